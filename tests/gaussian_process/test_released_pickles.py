"""Models that commit f528bef pickled give scikit-learn's predictions."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import sklearn.gaussian_process
from sklearn.base import clone

DATA = Path(__file__).parents[1] / "data"


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("count", [40, 1030])
def test_a_released_pickle_opens_whole(count):
    model = pickle.loads((DATA / f"released-regressor-{count}.pkl").read_bytes())
    y = model.y_train_ * model._y_train_std + model._y_train_mean
    reference = sklearn.gaussian_process.GaussianProcessRegressor(
        clone(model.kernel), optimizer=None, normalize_y=True
    ).fit(model.X_train_, y)
    new, theta = np.array([[0.5, 0.5], [0.1, 0.9]]), model.kernel_.theta + 0.1
    for opened in (model, pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(opened.predict(new, True), reference.predict(new, True))
        np.testing.assert_allclose(opened.L_, reference.L_, atol=1e-10)
        assert opened.log_marginal_likelihood(theta) == pytest.approx(
            reference.log_marginal_likelihood(theta)
        )
