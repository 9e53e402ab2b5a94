import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meds_lightning import PredefinedSplit
from meds_lightning.errors import DataError, MismatchError, MissingPathError, SettingError
from meds_lightning.signals import MeshPatches
from meds_lightning.signals.clustering import cluster
from tests.signals.studies import (
    assert_serves,
    module,
    recording,
    sphere,
    write_cifti,
    write_surface,
)

N_VERTICES = 200
CORTEX = {"CortexLeft": np.arange(20, 200), "CortexRight": np.arange(0, 180, 2)}
SURFACES = "{subject}/{subject}.{hemi}.surf.gii"


@settings(max_examples=60)
@given(st.lists(st.tuples(*[st.integers(0, 3)] * 3), min_size=1, max_size=25), st.data())
def test_no_group_is_empty_even_where_points_coincide(points, data):
    n, first = data.draw(st.integers(1, len(points))), data.draw(st.integers(0, len(points) - 1))
    assert set(cluster(np.array(points), n, first)) == set(range(n))


def test_groups_are_even_and_each_point_is_with_the_nearest_centre():
    points = sphere(2000)
    groups = cluster(points, 12, 0)
    centres = np.stack([points[groups == group].mean(0) for group in range(12)])
    nearest = np.linalg.norm(points[:, None] - centres, axis=2).argmin(1)
    assert (nearest == groups).mean() > 0.99
    assert np.bincount(groups).max() < 1.3 * np.bincount(groups).min()


def test_far_clumps_get_a_group_each():
    points = np.concatenate([sphere(n) + 5000 * i for i, n in enumerate((100, 5, 20))])
    assert sorted(np.bincount(cluster(points, 3, 0))) == [5, 20, 100]


def write_surfaces(root, subject, points, sides=("L", "R")):
    for side, structure in zip(sides, CORTEX, strict=True):
        write_surface(root / subject / f"{subject}.{side}.surf.gii", points, structure)


def set_splits(root, **splits):
    rows = "".join(f"{subject},{split}\n" for subject, split in splits.items())
    (root / "splits.csv").write_text(f"subject_id,split\n{rows}")


def mesh_module(root, n_patches=9, seed=0, **settings):
    defaults = {
        "pattern": "{subject}/{run}.dtseries.nii",
        "patches": MeshPatches(SURFACES, n_patches, seed),
        "split": PredefinedSplit(root / "splits.csv"),
    }
    return module(root, **(defaults | settings))


@pytest.fixture
def study(tmp_path):
    """Subject a is held out, so b is the first that trains."""
    study = {}
    for n, subject in enumerate("abc"):
        (tmp_path / subject).mkdir()
        write_surfaces(tmp_path, subject, np.random.default_rng(n).permutation(sphere(N_VERTICES)))
        for run in ("LR", "RL"):
            values = study[subject, run] = recording(12, 270, len(study)).astype(np.float32)
            write_cifti(tmp_path / subject / f"{run}.dtseries.nii", values, CORTEX, N_VERTICES)
    set_splits(tmp_path, a="held_out", b="train", c="train")
    return study


def test_from_cifti_and_gifti_to_batches(tmp_path, study):
    data = mesh_module(tmp_path)
    left, right = data.patches[:180], data.patches[180:]
    assert (set(left), set(right)) == (set(range(6)), {6, 7, 8})
    points = np.random.default_rng(1).permutation(sphere(N_VERTICES))[CORTEX["CortexLeft"]]
    centres = np.stack([points[left == patch].mean(0) for patch in range(6)])
    assert (np.linalg.norm(points[:, None] - centres, axis=2).argmin(1) == left).all()
    assert_serves(data, study, data.patches)
    assert next(iter(data.train_dataloader())).tokens.shape == (8, 8, 9)


def test_only_the_first_training_subjects_cortex_and_the_seed_count(tmp_path, study):
    before = mesh_module(tmp_path).patches
    points = np.random.default_rng(1).permutation(sphere(N_VERTICES))
    points[1:20:2] = 1e6  # The medial wall of both hemispheres.
    for surface in tmp_path.glob("*/*.gii"):
        surface.unlink()
    write_surfaces(tmp_path, "b", points, ("lh", "rh"))
    np.testing.assert_array_equal(mesh_module(tmp_path).patches, before)
    assert (mesh_module(tmp_path, seed=1).patches != before).any()


def test_a_checkpoint_is_refused_under_other_patches_and_accepted_with_its_own(tmp_path, study):
    trained = mesh_module(tmp_path)
    state, patches = trained.state_dict(), trained.patches
    set_splits(tmp_path, a="train", b="train", c="train")
    with pytest.raises(MismatchError, match="patches"):
        mesh_module(tmp_path).load_state_dict(state)
    mesh_module(tmp_path, patches=patches).load_state_dict(state)


def test_it_is_rebuilt_from_its_hyperparameters(tmp_path, study):
    data = mesh_module(tmp_path)
    np.testing.assert_array_equal(type(data)(**data.hparams).patches, data.patches)


def test_wrong_surfaces_are_refused_by_name(tmp_path, study):
    left = tmp_path / "b/b.L.surf.gii"
    spoilers = [
        (lambda: write_surface(left, sphere(150)), DataError, "150 vertices"),
        (lambda: write_surface(left, sphere(200), "CortexRight"), DataError, "CortexRight"),
        (lambda: write_surface(left, sphere(200) * np.nan), DataError, "not finite"),
        (lambda: left.write_text("<GIFTI"), DataError, "not a readable GIFTI"),
        (left.unlink, MissingPathError, "does not exist"),
    ]
    for spoil, error, cause in spoilers:
        spoil()
        with pytest.raises(error, match=rf"b\.L\.surf\.gii.*{cause}"):
            mesh_module(tmp_path).prepare_data()


def test_a_run_with_another_medial_wall_is_refused(tmp_path, study):
    shifted = CORTEX | {"CortexLeft": np.arange(180)}
    write_cifti(tmp_path / "c/RL.dtseries.nii", study["c", "RL"], shifted, N_VERTICES)
    with pytest.raises(DataError, match=r"c/RL\.dtseries\.nii and .* vertices"):
        mesh_module(tmp_path).prepare_data()


def test_settings_that_cannot_work(tmp_path, study):
    for n_patches in (1, 271):
        with pytest.raises(SettingError, match="use 2 to 270"):
            mesh_module(tmp_path, n_patches).prepare_data()
    with pytest.raises(SettingError, match="mesh_pattern"):
        MeshPatches("{subject}.L.surf.gii", 4)
    with pytest.raises(SettingError, match="dtseries"):
        mesh_module(tmp_path, pattern="{subject}.npy")
    set_splits(tmp_path, a="held_out", b="held_out", c="tuning")
    with pytest.raises(DataError, match="needs a training subject"):
        mesh_module(tmp_path).prepare_data()
