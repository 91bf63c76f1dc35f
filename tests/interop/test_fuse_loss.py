import copy
import inspect
import io
import pickle

import pytest
from helpers import ROOT

import prim

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from torch.testing import assert_close  # noqa: E402

from prim.interop.torch import causal_lm_loss  # noqa: E402
from prim.interop.transformers import fuse_loss  # noqa: E402

SIZES = {
    "vocab_size": 97,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.5,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MODELS = {
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "llama": {},
    "qwen2": {},
    "cohere": {"logit_scale": 1.0},
    "gemma2": {"final_logit_softcapping": 3.0, "head_dim": 8},
    "granite": {"logits_scaling": 4.0},
    "mixtral": {"output_router_logits": True, "router_aux_loss_coef": 0.5},
    "hyperclovax": {"logits_scaling": 0.25},
    "minicpm3": {"dim_model_base": 4, "q_lora_rank": 8, "kv_lora_rank": 8},
    "recurrent_gemma": {"logits_soft_cap": 0.5, "block_types": ["attention"], "lru_width": 16},
    "falcon_h1": {
        "lm_head_multiplier": 0.25,
        "mamba_d_ssm": 16,
        "mamba_n_heads": 2,
        "mamba_d_state": 4,
        "mamba_chunk_size": 4,
    },
}
TOKENS = torch.randint(3, 97, (4, 9), generator=torch.Generator().manual_seed(0))
LABELS = TOKENS.masked_fill(torch.arange(9) < torch.tensor([[0], [6], [2], [4]]), -100)


def make(name="llama"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES, **MODELS[name])
    return transformers.AutoModelForCausalLM.from_config(config).train()


def outcome(model, **options):
    output = model(TOKENS, labels=LABELS, **options)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return output.loss, *torch.autograd.grad(output.loss, trained)


@pytest.mark.parametrize("name", MODELS)
def test_the_loss_and_the_gradients_are_the_models_own(simd, name):
    plain, fused = make(name), fuse_loss(make(name))
    for options in ({}, {"num_items_in_batch": torch.tensor(50)}, {"shift_labels": LABELS}):
        assert_close(outcome(fused, **options), outcome(plain, **options), atol=2e-5, rtol=1e-4)
    assert fused(TOKENS, labels=LABELS).logits is None


def test_a_model_in_f64():
    assert_close(
        outcome(fuse_loss(make().double())), outcome(make().double()), atol=1e-5, rtol=1e-5
    )


def test_everything_else_is_as_before():
    plain, fused = make(), make()
    state = torch.get_rng_state()
    assert fuse_loss(fuse_loss(fused)) is fused
    assert torch.equal(state, torch.get_rng_state())
    assert inspect.signature(fused.forward) == inspect.signature(plain.forward)
    assert_close(fused.state_dict(), plain.state_dict())
    assert_close(fused(TOKENS).logits, plain(TOKENS).logits)
    loss, logits, *_ = fused(TOKENS, labels=LABELS, return_dict=False)
    assert_close(loss, plain(TOKENS, labels=LABELS).loss)
    assert logits is None
    plain.eval(), fused.eval()
    assert_close(fused(TOKENS, labels=LABELS)[:2], plain(TOKENS, labels=LABELS)[:2])
    assert_close(*(model.generate(TOKENS, max_new_tokens=3) for model in (fused, plain)))


def assert_trains_as(model, plain):
    assert_close(outcome(model), outcome(plain), atol=2e-5, rtol=1e-4)
    assert model(TOKENS, labels=LABELS).logits is None


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def pickled(model):
    return pickle.loads(pickle.dumps(model))


def assert_a_copy_is_independent(model, clone):
    plain, twin = make(), clone(model)
    for each in (plain, twin):
        torch.manual_seed(1)
        each.resize_token_embeddings(120, mean_resizing=False)
    assert_trains_as(twin, plain)
    assert_trains_as(model, make())


@pytest.mark.parametrize("clone", [copy.deepcopy, pickled, saved_and_loaded])
def test_a_copy_uses_its_own_weights(simd, clone):
    model = fuse_loss(make())
    model.bound_to_itself = model.forward
    assert_a_copy_is_independent(model, clone)
    twin = clone(model)
    assert twin.bound_to_itself.__self__ is twin


def test_a_shallow_copy_has_its_own_mode():
    model = fuse_loss(make())
    twin = copy.copy(model).eval()
    assert twin(TOKENS, labels=LABELS).logits is not None
    assert model(TOKENS, labels=LABELS).logits is None


def test_a_model_that_0_2_pickled(simd):
    """The file holds only what prim put in the model, since Transformers' attributes change."""
    model = pickle.loads((ROOT / "tests/stored/0.2.0-fused-model.pickle").read_bytes())
    vars(model).update(vars(make()))
    assert_a_copy_is_independent(model, copy.deepcopy)
    assert copy.copy(model).eval()(TOKENS, labels=LABELS).logits is not None
    again = pickle.dumps(model, protocol=2)
    assert b"prim.interop.transformers\nfuse_loss\n" in again
    assert again.count(b"prim.") == 1


def test_a_checkpoint_and_a_new_model_of_the_class_are_unfused(tmp_path):
    model = fuse_loss(make())
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert type(loaded) is type(type(model)(model.config)) is transformers.LlamaForCausalLM
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    assert_trains_as(model, loaded)


@pytest.mark.slow
def test_accelerates_mixed_precision(simd):
    accelerate = pytest.importorskip("accelerate")
    try:
        accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
        model = accelerator.prepare(fuse_loss(make()))
        twin = copy.deepcopy(model)
        twin(TOKENS, labels=LABELS).loss.backward()
        assert all(weight.grad is not None for weight in twin.parameters())
        assert all(weight.grad is None for weight in model.parameters())
        unwrapped = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    for clone in (copy.deepcopy, pickled):
        assert_a_copy_is_independent(unwrapped, clone)


def altering(change):
    class Altered(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels, **options):
            logits = self.lm_head(self.model(input_ids).last_hidden_state)
            loss = change(logits, lambda given: self.loss_function(given, labels, 97))
            return transformers.modeling_outputs.CausalLMOutput(loss, logits)

    return Altered(make().config)


def changed(change):
    model = make()
    change(model)
    return model


UNREPRODUCIBLE = {
    "shifted": lambda: altering(lambda logits, loss: loss(logits + torch.zeros(97))),
    "by class": lambda: altering(lambda logits, loss: loss(logits * torch.ones(97))),
    "detached": lambda: altering(lambda logits, loss: loss(logits.detach())),
    "rounded": lambda: altering(lambda logits, loss: loss(logits.to(torch.bfloat16))),
    "floored": lambda: altering(lambda x, loss: loss(torch.div(x, 1, rounding_mode="floor"))),
    "capped twice": lambda: altering(lambda logits, loss: loss(logits.tanh().tanh())),
    "learnt cap": lambda: altering(lambda logits, loss: loss(logits.tanh() * torch.ones(()))),
    "clamped": lambda: altering(lambda logits, loss: loss(logits.clamp(-50, 50))),
    "penalised": lambda: altering(lambda x, loss: loss(x) + 1e-4 * x.logsumexp(-1).square().mean()),
    "faintly": lambda: altering(lambda logits, loss: loss(logits) + 1e-9 * logits.sum()),
    "predicts": lambda: altering(lambda logits, loss: loss(logits) + 0 * logits.argmax(-1).sum()),
    "own loss": lambda: altering(lambda logits, loss: logits.mean()),
    "no head": lambda: make().model,
    "hook": lambda: changed(lambda m: m.lm_head.register_forward_hook(lambda *given: given[2] * 2)),
    "backward hook": lambda: changed(lambda m: m.lm_head.register_full_backward_pre_hook(print)),
    "wrapped": lambda: changed(lambda m: setattr(m, "lm_head", torch.nn.Sequential(m.lm_head))),
    "loss_function": lambda: changed(lambda m: setattr(m, "loss_function", lambda *_, **__: 0)),
}


@pytest.mark.parametrize("case", UNREPRODUCIBLE)
def test_what_cannot_be_reproduced_is_refused(case):
    model = UNREPRODUCIBLE[case]()
    with pytest.raises(prim.Unimplemented, match="cannot reproduce"):
        fuse_loss(model)
    assert "forward" not in vars(model)


def test_a_refusal_gives_the_true_reason():
    for case, reason in {
        "clamped": "outside its loss_function: clamp",
        "wrapped": "torch.nn.modules.container.Sequential",
        "no head": "no language-model head",
    }.items():
        with pytest.raises(prim.Unimplemented, match=reason):
            fuse_loss(UNREPRODUCIBLE[case]())
    for other in (make().lm_head, transformers.LlamaForCausalLM):
        with pytest.raises(prim.InvalidArguments, match="Transformers model"):
            fuse_loss(other)


def assert_warns_once_and_is_unfused(model, plain, reason):
    with pytest.warns(UserWarning, match=f"unfused loss.*{reason}") as caught:
        for _ in range(2):
            assert_close(outcome(model), outcome(plain))
    assert sum("fuse_loss" in str(warning.message) for warning in caught) == 1
    assert model(TOKENS, labels=LABELS).logits is not None


LATER_CHANGES = {
    "Sequential": lambda m: setattr(m, "lm_head", torch.nn.Sequential(m.lm_head)),
    "hooks": lambda m: m.lm_head.register_forward_hook(lambda *given: given[2] * 2),
    "forward": lambda m: setattr(m.lm_head, "forward", lambda x: 2 * x @ m.lm_head.weight.T),
    "loss_function": lambda m: setattr(m, "loss_function", lambda logits, **_: logits.std()),
}


@pytest.mark.parametrize("reason", LATER_CHANGES)
def test_a_later_change_gives_the_unfused_loss(reason):
    model = fuse_loss(make())
    LATER_CHANGES[reason](model)
    assert_warns_once_and_is_unfused(model, changed(LATER_CHANGES[reason]), reason)


def test_the_loss_is_fused_again_when_a_hook_on_every_module_is_gone():
    model = fuse_loss(make())
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert_warns_once_and_is_unfused(model, make(), "hooks")
    assert_trains_as(model, make())


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


@pytest.mark.slow
def test_lora_beside_the_head(simd):
    model = with_lora(fuse_loss(make()))
    assert_trains_as(model, with_lora(make()))
    assert_trains_as(copy.deepcopy(model), with_lora(make()))


@pytest.mark.slow
@pytest.mark.parametrize("option", ["target_modules", "modules_to_save"])
def test_lora_on_the_head(option):
    model, plain = (with_lora(m, **{option: ["lm_head"]}) for m in (fuse_loss(make()), make()))
    assert_warns_once_and_is_unfused(model, plain, "its head is a peft")


class WarmingUp(transformers.LlamaForCausalLM):
    steps = 0

    def forward(self, input_ids, labels, penalty=0.0, **options):
        output = super().forward(input_ids, labels=labels, **options)
        self.steps += 1
        if penalty:
            output.loss = output.loss + penalty * output.logits.square().sum()
        return output


def test_what_forward_assigns_stays():
    model = fuse_loss(WarmingUp(make().config))
    for _ in range(3):
        model(TOKENS, LABELS)
    assert model.steps == 3


def test_a_call_that_uses_the_logits_is_refused():
    model = fuse_loss(WarmingUp(make().config))
    with pytest.raises(prim.Unimplemented, match="outside its loss_function"):
        model(TOKENS, LABELS, penalty=0.1)


class Scaling(transformers.LlamaForCausalLM):
    """It leaves its logits as they are, until a call gives it a `change`."""

    def __init__(self, config):
        torch.manual_seed(0)
        super().__init__(config)
        self.lm_head = torch.nn.Linear(16, 97)  # with a bias, which a scale must reach too
        self.loss_type = "ForCausalLM"
        self.scale = torch.nn.Parameter(torch.ones(1))

    def forward(self, input_ids, labels, change=lambda logits: logits, **options):
        logits = self.lm_head(self.model(input_ids, use_cache=False).last_hidden_state)
        logits = change(logits * self.scale)
        loss = self.loss_function(logits, labels, 97, **options)
        return transformers.modeling_outputs.CausalLMOutput(loss, logits)


def scaling_pair(scale=1.0):
    plain, fused = Scaling(make().config), fuse_loss(Scaling(make().config))
    for model in (plain, fused):
        model.scale.data.fill_(scale)
    return plain, fused


def in_place_through_a_view(logits):
    rows = logits.float().view(-1, logits.size(-1))
    rows /= 0.3
    return logits


CHANGES = {
    "none": lambda x: x,
    "temperature": lambda x: x / 0.3,
    "tensors": lambda x: torch.tensor(2.0) * torch.div(x, torch.tensor([0.7])),
    "negative": lambda x: -2 * x,
    "zero": lambda x: x * 0,
    "softcap": lambda x: 3 * torch.tanh(x / 0.5) / 2,
    "in place": in_place_through_a_view,
    "an unused copy": lambda x: (x.clone().mul_(5), x)[1],
}


@pytest.mark.parametrize("scale", [1.0, 2.5])
@pytest.mark.parametrize("change", CHANGES)
def test_what_each_call_does_to_the_logits_counts(simd, change, scale):
    found, expected = (outcome(model, change=CHANGES[change]) for model in scaling_pair(scale))
    assert_close(found, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x * torch.rand(*TOKENS.shape, 1),
        lambda x: x + 1,
        lambda x: x.flip(1),
        lambda x: x[:, :, :50],
        lambda x: torch.nn.functional.dropout(x, 0.5),
        lambda x: torch.ones(97) * x,
    ],
)
def test_a_change_that_the_probe_did_not_see_raises_at_its_call(change):
    with pytest.raises(prim.Unimplemented, match="outside its loss_function"):
        outcome(scaling_pair()[1], change=change)


def test_a_scale_that_is_set_later(simd):
    plain, fused = make("cohere"), fuse_loss(make("cohere"))
    plain.logit_scale = fused.logit_scale = 3.0
    assert_trains_as(fused, plain)


def test_a_config_that_the_model_no_longer_reads(simd):
    fused = fuse_loss(make("cohere"))
    fused.config.logit_scale = 3.0
    assert_trains_as(fused, make("cohere"))


def test_the_options_of_prims_own_loss_function(simd):
    plain, fused = scaling_pair()
    plain.loss_function = fused.loss_function = causal_lm_loss
    options = {"softcap": 2.0, "temperature": 0.5, "z_loss": 0.1, "change": lambda x: x * 3}
    assert_close(outcome(fused, **options), outcome(plain, **options), atol=2e-5, rtol=1e-4)


def test_several_losses_in_one_call(simd):
    class TwoHeads(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels, **options):
            hidden = self.model(input_ids).last_hidden_state
            heads = self.lm_head(hidden), self.lm_head(-hidden), hidden @ self.lm_head.weight.T / 2
            loss = sum(self.loss_function(logits, labels, 97) for logits in heads)
            return transformers.modeling_outputs.CausalLMOutput(loss, heads[0])

    plain = TwoHeads(make().config)
    assert_trains_as(fuse_loss(copy.deepcopy(plain)), plain)


@pytest.mark.slow
def test_a_learnt_scale_under_the_compiler_and_export(simd):
    plain, fused = scaling_pair(2.5)
    assert_trains_as(torch.compile(fused, backend="aot_eager", fullgraph=True), plain)
    exported = torch.export.export(fused, (TOKENS,), {"labels": LABELS}).module()
    assert_close(exported(TOKENS, labels=LABELS).loss, plain(TOKENS, labels=LABELS).loss)


def test_the_modes_that_fuse_loss_is_called_in_do_not_matter():
    model = make("gemma2")
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.inference_mode():
            fuse_loss(model)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(outcome(model), outcome(make("gemma2")), atol=2e-5, rtol=1e-4)


@pytest.mark.slow
def test_a_compiled_model(simd):
    model = fuse_loss(make("gemma2"))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_trains_as(compiled, make("gemma2"))


@pytest.mark.slow
def test_a_compiled_model_whose_head_was_replaced():
    model = fuse_loss(make())
    LATER_CHANGES["Sequential"](model)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_warns_once_and_is_unfused(compiled, make(), "Sequential")


@pytest.mark.slow
@pytest.mark.parametrize("training", [False, True])
def test_an_exported_model(simd, training):
    options = {"labels": LABELS, "use_cache": False}
    program = torch.export.export(fuse_loss(make()).train(training), (TOKENS,), options)
    found, expected = program.module()(TOKENS, **options), make()(TOKENS, **options)
    assert_close(found.loss, expected.loss)
    assert_close(found.logits, None if training else expected.logits)
    nodes = program.run_decompositions({}).graph.nodes
    shapes = [getattr(node.meta.get("val"), "shape", None) for node in nodes]
    assert ((*TOKENS.shape, SIZES["vocab_size"]) in shapes) != training


@pytest.mark.slow
@pytest.mark.parametrize("bf16", [False, True])
def test_trainer_with_gradient_accumulation(tmp_path, bf16):
    pytest.importorskip("accelerate")

    def train(model):
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            max_steps=2,
            learning_rate=0.01,
            optim="sgd",
            use_cpu=True,
            bf16=bf16,
            save_strategy="no",
            disable_tqdm=True,
        )
        rows = [{"input_ids": x, "labels": y} for x, y in zip(TOKENS, LABELS, strict=True)]
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        loss = trainer.train().training_loss
        return loss, trainer.predict(rows).predictions, list(model.parameters())

    tolerance = 0.05 if bf16 else 1e-4
    found, expected = train(fuse_loss(make("gemma2"))), train(make("gemma2"))
    assert_close(found, expected, atol=tolerance, rtol=tolerance)
