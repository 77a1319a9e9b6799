"""Covariances and correlations, with missing values. `driver` has the steps."""
