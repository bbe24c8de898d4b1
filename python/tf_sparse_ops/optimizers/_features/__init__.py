"""The features of the step. docs/architecture.md says how to add one."""

from tf_sparse_ops.optimizers._features import (
    accumulation,
    averages,
    changes,
    clipping,
    constraints,
    exact,
    float8,
    rate_factors,
    renewed_rows,
    table_costs,
)

# Each hook is called in this order. Saved files list the features' variables in it, so a new
# feature that has variables goes last.
FEATURES = (
    float8.Float8Scales,
    renewed_rows.RenewedRows,
    exact.ExactMode,
    table_costs.TableCosts,
    clipping.Clipping,
    averages.Averages,
    accumulation.Accumulation,
    constraints.Constraints,
    changes.Changes,
    rate_factors.RateFactors,
)
