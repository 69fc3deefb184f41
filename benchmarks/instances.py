"""Test instances from the literature, with values computed independently of this package."""

import numpy as np

import ppl_bandits as pb
from ppl_bandits.reproduce.best_arm import hard_instance, named_policy

MEANS = {
    "shang_mu1": [0.5, 0.9, 0.4, 0.45, 0.44999],
    "shang_mu2": [1, 0.8, 0.75, 0.7],
    "gk_mu1": [0.5, 0.45, 0.43, 0.4],
    "gk_mu2": [0.3, 0.21, 0.2, 0.19, 0.18],
    "two_arms": [0.6, 0.4],
    "ten_equal_gaps": [0.7, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5],
}

# T*, T* with beta = 1/2, and the time of uniform sampling.
TIMES = {
    ("shang_mu1", "gaussian"): (91.715427, 101.273737, 125.0),
    ("shang_mu1", "bernoulli"): (17.482301, 18.437885, 24.570212),
    ("shang_mu2", "gaussian"): (274.553995, 288.022856, 400.0),
    ("shang_mu2", "bernoulli"): (17.026308, 17.059944, 26.708773),
    ("gk_mu1", "gaussian"): (3972.808088, 4090.914417, 6400.0),
    ("gk_mu1", "bernoulli"): (989.79214, 1019.371573, 1595.326245),
    ("gk_mu2", "gaussian"): (1728.376114, 1899.583463, 2469.135802),
    ("gk_mu2", "bernoulli"): (326.642112, 362.570602, 467.17219),
    ("two_arms", "gaussian"): (200.0, 200.0, 200.0),
    ("two_arms", "bernoulli"): (49.663496, 49.663496, 49.663496),
    ("ten_equal_gaps", "gaussian"): (800.0, 1000.0, 1000.0),
    ("ten_equal_gaps", "bernoulli"): (187.317403, 231.455655, 238.028072),
}

_CIRCLE = [
    [1, 0],
    [-0.7071067811865475, 0.7071067811865476],
    [0.6329813066769582, 0.7741670784769464],
    [0.8048354510896435, 0.5934980174097721],
    [0.6708824723277438, 0.7415636913464777],
]
# Features and true weights.
LINEAR = {
    "hard_d2_a0.1_c1": hard_instance(2, 0.1, 1),
    "hard_d2_a0.1_c2": hard_instance(2, 0.1, 2),
    "hard_d2_a0.01_c2": hard_instance(2, 0.01, 2),
    "hard_d2_pi6_c1": hard_instance(2, np.pi / 6, 1),
    "hard_d2_pi6_c2": hard_instance(2, np.pi / 6, 2),
    "hard_d2_pi4_c1": hard_instance(2, np.pi / 4, 1),
    "hard_d2_pi4_c2": hard_instance(2, np.pi / 4, 2),
    "hard_d5_a0.1_c2": hard_instance(5, 0.1, 2),
    "basis_0.9_0.5_0.5": (np.eye(3), np.array([0.9, 0.5, 0.5])),
    "basis_shang_mu2": (np.eye(4), np.array(MEANS["shang_mu2"])),
    "circle": (np.array(_CIRCLE), np.array([1.0, 0])),
}

# T*, the values of the G and XY designs, and the time of uniform sampling.
DESIGNS = {
    "hard_d2_a0.1_c1": (880.600322, 2.0, 4.0, 2399.001),
    "hard_d2_a0.1_c2": (220.150081, 2.0, 4.0, 599.75025),
    "hard_d2_a0.01_c2": (20200.165, 2.0, 4.0, 59999.75),
    "hard_d2_pi6_c1": (44.7846097, 2.0, 4.0, 86.5692194),
    "hard_d2_pi6_c2": (11.1961524, 2.0, 4.0, 21.6423048),
    "hard_d2_pi4_c1": (23.3137085, 2.0, 4.0, 37.9705627),
    "hard_d2_pi4_c2": (5.82842713, 2.0, 4.0, 9.49264069),
    "hard_d5_a0.1_c2": (221.725003, 5.0, 10.0, 1199.5005),
    "basis_0.9_0.5_0.5": (72.8553391, 3.0, 6.0, 75.0),
    "basis_shang_mu2": (274.553995, 4.0, 8.0, 400.0),
    "circle": (34.6625413, 2.0, 4.0, 70.2214768),
}

# By instance, family, delta and policy: the mean stopping time under the heuristic threshold, and
# its standard error.
STOPPING_TIMES = {
    ("shang_mu1", "gaussian", 0.01, "t3c"): (652.8, 15.4),
    ("shang_mu1", "gaussian", 0.01, "round-robin"): (957.0, 9.2),
    ("shang_mu1", "gaussian", 0.01, "ttts"): (688.8, 8.4),
    ("shang_mu1", "gaussian", 0.01, "eb-tci"): (667.3, 7.7),
    ("shang_mu1", "gaussian", 0.01, "t3c, adaptive"): (595.3, 7.2),
    ("shang_mu1", "bernoulli", 0.01, "t3c"): (110.7, 1.0),
    ("shang_mu1", "bernoulli", 0.01, "round-robin"): (176.6, 1.7),
    ("shang_mu2", "gaussian", 0.01, "t3c"): (1818.2, 21.3),
    ("shang_mu2", "gaussian", 0.01, "round-robin"): (2698.9, 30.2),
    ("shang_mu2", "gaussian", 0.01, "ttts"): (1949.6, 25.7),
    ("shang_mu2", "gaussian", 0.01, "eb-tci"): (1877.6, 24.8),
    ("shang_mu2", "gaussian", 0.01, "t3c, adaptive"): (1725.4, 26.2),
    ("shang_mu2", "bernoulli", 0.01, "t3c"): (114.5, 0.7),
    ("shang_mu2", "bernoulli", 0.01, "round-robin"): (191.9, 1.1),
    ("hard_d2_pi6_c1", "linear", 0.01, "round-robin"): (529.3, 13.6),
    ("hard_d2_pi6_c1", "linear", 0.01, "lingape"): (279.1, 6.9),
    ("hard_d2_pi6_c1", "linear", 0.01, "l-t3c-greedy"): (280.7, 7.0),
    ("hard_d2_pi6_c1", "linear", 0.01, "lingame"): (302.0, 7.8),
    ("hard_d2_pi4_c2", "linear", 0.1, "l-t3c"): (91.5, 2.9),
    ("hard_d2_pi4_c2", "linear", 0.1, "l-t3c-greedy"): (27.5, 0.7),
    ("hard_d2_pi4_c2", "linear", 0.1, "lingape"): (27.5, 0.7),
    ("hard_d2_pi6_c2", "linear", 0.01, "round-robin"): (137.9, 3.3),
    ("hard_d2_pi6_c2", "linear", 0.01, "lingape"): (78.0, 1.7),
    ("hard_d2_pi6_c2", "linear", 0.01, "l-t3c-greedy"): (77.3, 1.8),
    ("hard_d2_pi6_c2", "linear", 0.01, "lingame"): (78.5, 1.8),
    ("hard_d2_pi6_c2", "linear", 0.01, "l-t3c"): (717.0, 18.8),
    ("hard_d2_pi6_c1", "linear", 0.01, "lingame-c"): (310.7, 8.1),
    ("hard_d2_pi4_c1", "linear", 0.1, "l-t3c"): (328.5, 11.5),
    ("hard_d2_pi4_c1", "linear", 0.1, "l-t3c-greedy"): (94.0, 2.9),
    ("hard_d2_pi4_c1", "linear", 0.1, "lingape"): (88.4, 2.9),
}


def problem(name: str, family: str, policy: str) -> tuple[pb.Agent, pb.Environment]:
    """An agent and its world, with the papers' priors. A policy's name may end in ", adaptive"."""
    rule = named_policy(policy)
    if family == "linear":
        features, theta = LINEAR[name]
        model = pb.families.LinearArms(features)
        env = pb.envs.Linear(features, theta)
    elif family == "gaussian":
        model = pb.families.Gaussian(prior_sd=1000)
        env = pb.envs.Gaussian(MEANS[name])
    else:
        model, env = pb.families.Bernoulli(), pb.envs.Bernoulli(MEANS[name])
    return pb.Agent(model, len(env.means), sampler="exact", policy=rule, seed=0), env
