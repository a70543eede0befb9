import runpy
from pathlib import Path

import numpy as np

EXAMPLES = Path(__file__).parents[1] / "examples"


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def test_the_classifier_generalises():
    assert example("classifier")["main"]() > 0.95


def test_the_autoencoder_beats_the_best_linear_code_of_its_size():
    autoencoder = example("autoencoder")
    [pixels] = autoencoder["problem"](0)[2]
    linear_error = np.linalg.eigvalsh(np.cov(pixels.T))[:-6].sum() / 64
    assert autoencoder["main"](steps=600) < linear_error / 2


def test_ppo_switches_to_kfac_in_ten_lines_and_learns_at_least_as_well():
    assert (EXAMPLES / "ppo.py").read_text().count("  # K-FAC") <= 10
    train = example("ppo")["train"]
    for seed in (1, 2, 3):
        adam, kfac = (train(kfac, seed, rollouts=30) for kfac in (False, True))
        assert np.mean(kfac) >= np.mean(adam)
        assert kfac[-1] > 100
