"""The complementary error function."""

from prim.codegen.vector.emitter import width
from prim.codegen.vector.maths import exp_nonpositive, polynomial
from prim.codegen.vector.value import Value, minimum

# A Chebyshev fit of erfc(x) exp(x^2) (x + 3) in t = (x - 3) / (x + 3), up to where erfc vanishes.
_VANISHES = {32: 11.0, 64: 28.0}
_POLYNOMIALS = {
    32: (  # 6e-9
        *(1.07400691, -0.88339447, 0.590228481, -0.310466335, 0.119526904, -0.0268387951),
        *(-0.00121794866, 0.00308217092, -0.00049362845, -0.000331862821),
    ),
    64: (  # 5e-16
        *(1.07400690708834, -0.8833944531698888, 0.5902283571040221, -0.31046726190012897),
        *(0.11952776129110156, -0.02682723463493338, -0.0012124166988570111, 0.003034062107886669),
        *(-0.000548309000434746, -0.00027677836834731406, 0.00010755762571815219),
        *(3.039920110229639e-05, -1.745738060594436e-05, -4.748180000254407e-06),
        *(2.7375096111748635e-06, 9.892443412020995e-07, -3.725772167533675e-07),
        *(-2.1325832591082194e-07, 2.185760446862804e-08, 3.0820404580012624e-08),
        5.042826892250592e-09,
    ),
}


def erfc_nonnegative(x: Value) -> Value:
    """1 - erf(x) for x >= 0, accurate however small it gets."""
    x = minimum(_VANISHES[width(x.element)], x)
    inverse = 1.0 / (x + 3.0)
    series = polynomial((x - 3.0) * inverse, _POLYNOMIALS[width(x.element)])
    return series * inverse * exp_nonpositive(-x * x)
