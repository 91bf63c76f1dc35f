import copy
import inspect
import pickle

import pytest

import prim

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from torch.testing import assert_close  # noqa: E402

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
    "gemma2": {"final_logit_softcapping": 3.0, "head_dim": 8},
    "granite": {"logits_scaling": 4.0},
    "mixtral": {"output_router_logits": True, "router_aux_loss_coef": 0.5},
}
TOKENS = torch.randint(3, 97, (4, 9), generator=torch.Generator().manual_seed(0))
LABELS = TOKENS.masked_fill(torch.arange(9) < torch.tensor([[0], [6], [2], [4]]), -100)


def make(name="llama"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES, **MODELS[name])
    return transformers.AutoModelForCausalLM.from_config(config).train()


def outcome(model, **options):
    output = model(TOKENS, labels=LABELS, **options)
    return output.loss, *torch.autograd.grad(output.loss, list(model.parameters()))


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


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_uses_its_own_weights(clone):
    plain, twin = make(), clone(fuse_loss(make()))
    for model in (plain, twin):
        torch.manual_seed(1)
        model.resize_token_embeddings(120, mean_resizing=False)
    assert_close(outcome(twin), outcome(plain), atol=2e-5, rtol=1e-4)
    assert twin(TOKENS, labels=LABELS).logits is None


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
    "scaled": lambda: altering(lambda logits, loss: loss(logits * 1.02)),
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


def test_a_head_that_is_wrapped_later_is_refused_too():
    model = fuse_loss(make())
    model.lm_head = torch.nn.Sequential(model.lm_head)
    with pytest.raises(prim.Unimplemented, match="Sequential"):
        model(TOKENS, labels=LABELS)
    with pytest.raises(prim.InvalidArguments, match="Transformers model"):
        fuse_loss(model.lm_head)


def test_a_hook_on_every_module_is_refused():
    model = fuse_loss(make())
    with (
        torch.nn.modules.module.register_module_forward_hook(lambda *_: None),
        pytest.raises(prim.Unimplemented, match="hooks"),
    ):
        model(TOKENS, labels=LABELS)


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


def test_the_modes_that_fuse_loss_is_called_in_do_not_matter():
    model = make("gemma2")
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.inference_mode():
            fuse_loss(model)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(outcome(model), outcome(make("gemma2")), atol=2e-5, rtol=1e-4)


@pytest.mark.thorough
def test_a_compiled_model():
    compiled = torch.compile(fuse_loss(make("gemma2")), backend="aot_eager")
    assert_close(outcome(compiled), outcome(make("gemma2")), atol=2e-5, rtol=1e-4)


@pytest.mark.thorough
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
