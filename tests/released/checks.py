"""What results and saved files hold, and the closed form that the files must lead to."""

import json
import zipfile

import numpy as np


def assert_has(found, names):
    assert sorted(set(names.split()) - set(found)) == []


def saved_rows(path):
    """The arms, weights and columns, read as docs/saving.md describes them."""
    with zipfile.ZipFile(path) as archive:
        data = json.loads(archive.read("agent.json"))["data"]
        entries = [
            data["arms"],
            data.get("counts") or data["weights"],
            *(column["array"] for column in data["rows"]),
        ]
        return [np.load(archive.open(entry["npy"])).tolist() for entry in entries]


def one_hot(arms, labels="abc"):
    return 1.0 * (arms[:, None] == np.array(list(labels)))


def posterior(features, rewards, weights, prior_covariance):
    """The mean and covariance of a regression with unit noise, under a centred normal prior."""
    weighted = features.T.astype(float) * weights
    covariance = np.linalg.inv(np.linalg.inv(prior_covariance) + weighted @ features)
    return covariance @ weighted @ rewards, covariance
