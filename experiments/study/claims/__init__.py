"""The preset `claims`: each method with the priors and the budget that suit it."""
