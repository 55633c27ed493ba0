"""What each of torch's operators means, in terms of the lowerings. Importing this fills the table."""

from gingham.frontends.pytorch.rules import (  # noqa: F401
    activations,
    attention,
    complex_numbers,
    indexing,
    linear_algebra,
    losses,
    movement,
    normalisation,
    optimizers,
    pointwise,
    pooling,
    products,
    recurrent,
    reductions,
    regions,
    resampling,
)
