"""Load LightGBM safely, and settle which of its parameters a user may set."""

import sys
from collections.abc import Mapping
from typing import Any

from flwr_vfl.errors import InputError
from flwr_vfl.settings import suggest

try:
    import lightgbm as lightgbm
except OSError as error:
    raise InputError(
        "learner = 'trees' needs LightGBM, which cannot load the OpenMP library. On macOS run: "
        "brew install libomp. On Debian or Ubuntu: apt install libgomp1",
        key="learner",
    ) from error

if sys.platform == "darwin":
    # LightGBM and torch each load an OpenMP runtime there, and the second crashes in its worker
    # threads. Only this limit also covers loading a stored booster.
    lightgbm.basic._LIB.LGBM_SetMaxThreads(1)

_APPLIED = {
    *("num_iterations", "early_stopping_round", "early_stopping_min_delta", "learning_rate"),
    *("num_leaves", "max_depth", "min_data_in_leaf", "min_sum_hessian_in_leaf", "path_smooth"),
    *("min_gain_to_split", "max_delta_step", "lambda_l1", "lambda_l2", "extra_trees", "seed"),
    *("bagging_fraction", "bagging_freq", "feature_fraction", "feature_fraction_bynode"),
    *("max_bin", "min_data_in_bin", "bin_construct_sample_cnt", "min_data_per_group", "cat_l2"),
    *("cat_smooth", "max_cat_threshold", "max_cat_to_onehot"),
    *("monotone_constraints_method", "monotone_penalty"),
}
_INSTEAD = {
    "monotone_constraints": "Name the columns under 'monotone'.",
    "categorical_feature": "Name the columns under 'columns'.",
    "objective": "The task decides it, and the label holder's 'loss'.",
    "num_threads": "Set OMP_NUM_THREADS.",
    **dict.fromkeys(("is_unbalance", "scale_pos_weight"), "The label holder can set 'weight'."),
}


def main_parameters(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return `given` under LightGBM's main names, or refuse one that would not be applied.

    LightGBM itself ignores a typo, and an alias of a parameter that is also set by its main name.
    """
    aliases = lightgbm.basic._ConfigAliases._get_all_param_aliases()
    names = {alias: name for name, own in aliases.items() for alias in (name, *own)}
    found: dict[str, Any] = {}
    for key, value in given.items():
        if (name := names.get(key)) is None:
            known = [alias for alias in names if names[alias] in _APPLIED]
            problem = f"is no parameter of LightGBM. {suggest(key, known)}"
        elif name not in _APPLIED:
            problem = f"cannot be set here. {_INSTEAD.get(name, 'Leave it out.')}"
        elif name in found:
            problem = f"is another name for '{name}', which is set twice. Keep one."
        else:
            found[name] = value
            continue
        raise InputError(f"The learner's setting {key!r:.80} {problem}", key="learner")
    # Without a frequency, LightGBM does no bagging.
    return {"bagging_freq": 1} | found if "bagging_fraction" in found else found
