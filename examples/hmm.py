"""A hidden Markov model's forward pass: prim inside an @njit loop, beside SciPy."""

import time

import numba
import numpy as np
import scipy.special

import prim

STATES = 64
STEPS = 2000


@numba.njit
def forward_with_prim(log_transitions: np.ndarray, log_emissions: np.ndarray) -> float:
    """`log_transitions[i, j]` is that of moving to state i from state j."""
    alpha = log_emissions[0] - np.log(STATES)
    previous = np.empty(STATES)
    paths = np.empty(STATES)
    for step in range(1, len(log_emissions)):
        previous, alpha = alpha, previous
        for state in range(STATES):
            for source in range(STATES):
                paths[source] = previous[source] + log_transitions[state, source]
            alpha[state] = prim.logsumexp(paths) + log_emissions[step, state]
    return prim.logsumexp(alpha)


def forward_with_scipy(log_transitions: np.ndarray, log_emissions: np.ndarray) -> float:
    alpha = log_emissions[0] - np.log(STATES)
    for emission in log_emissions[1:]:
        alpha = scipy.special.logsumexp(alpha + log_transitions, axis=1) + emission
    return scipy.special.logsumexp(alpha)


def main() -> None:
    rng = np.random.default_rng(0)
    log_transitions = prim.log_softmax(rng.normal(0, 2, (STATES, STATES)), axis=0)
    distances = rng.normal(0, 2, (STEPS, 1)) - np.linspace(-4, 4, STATES)
    log_emissions = -(distances**2 + np.log(2 * np.pi)) / 2
    forward_with_prim(log_transitions, log_emissions[:2])  # compiles
    results = []
    for name, forward in {"SciPy": forward_with_scipy, "prim": forward_with_prim}.items():
        start = time.perf_counter()
        results.append(forward(log_transitions, log_emissions))
        milliseconds = (time.perf_counter() - start) * 1e3
        print(f"{name:5} log-likelihood {results[-1]:.6f} in {milliseconds:.0f} ms")
    print(f"difference {abs(results[0] - results[1]):.1e}")


if __name__ == "__main__":
    main()
