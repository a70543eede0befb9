"""What is sent to a cluster, with no Ray running."""

import functools
import importlib
import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest

from acktr.bench import remote
from acktr.cluster import connection, search
from acktr.cluster.project import EXTRA_LIST, Project, Work
from acktr.config.fitting import by_name, make_task, settings_for
from acktr.errors import InputError, TrainingError
from acktr.runs.folder import RunFolder

ROBOT = "import gymnasium as gym\n\ndef make(**_):\n    return gym.make('CartPole-v1')\n\ndef later():\n    "
PRIVATE_KEY = "-----BEGIN OPENSSH PRIVATE KEY-----"
BYSTANDERS = (".env", ".ssh/id_rsa", "notes.txt", "taxes.json", "other.py", "data/people.csv", "data/map.npy")
TETRAHEDRON = "v 0 0 0\nv 1 0 0\nv 0 1 0\nv 0 0 1\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"


@pytest.fixture(autouse=True)
def project_folder(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.syspath_prepend(Path.cwd())
    write(dict.fromkeys(BYSTANDERS, ""))
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("robot", "parts")]:
        del sys.modules[name]


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    importlib.invalidate_caches()


def project_of(env="robot:make", network=None, **given):
    given = by_name(given | ({"network": network} if network else {}))
    task = make_task(env, given)
    return Project.of([Work(task, settings_for(task, None, given), network)])


def sent(*arguments, **given):
    return {file.as_posix() for file in project_of(*arguments, **given).files}


@pytest.mark.parametrize(
    ("line", "needed"),
    [
        ("pass", []),
        ("open('data/map.npy')", ["data/map.npy"]),
        ("load(os.path.join(os.path.dirname(__file__), 'data', 'map.npy'))", ["data/map.npy"]),
        ("(Path(__file__).parent / 'data' / 'map.npy').read_bytes()", ["data/map.npy"]),
        ("os.listdir('levels')", ["levels/a.txt", "levels/hard/b.txt"]),
        ("open(f'levels/{name}.txt')", ["levels/a.txt"]),
        ("open('levels/{}.txt'.format(name))", ["levels/a.txt"]),
        ("Path('levels').rglob('b.*')", ["levels/hard/b.txt"]),
        ("open(f'{number}.map')", ["7.map"]),
        ("name = 'maze'; open(name + '.txt')", ["maze.txt"]),
        ("options.get('data', 'maze.txt')", ["maze.txt"]),
        ("import helper", ["helper.py"]),
        ("from parts.arm import Arm", ["parts/__init__.py", "parts/arm.py", "parts/hand.py", "helper.py"]),
        (
            "import_module(f'parts.{kind}')",
            ["parts/__init__.py", "parts/arm.py", "parts/hand.py", "helper.py"],
        ),
        ("gym.register('Mine-v0', 'helper:Mine')", ["helper.py"]),
        ("return {'data': info['data'], 1: info.get('data'), 2: mode == 'data'}", []),
        ("use('.', '..', '/', '', '*', '*.txt', '**/*', f'{a}', f'{a}/{b}', f'{a}.{b}', '{}', 'x' * 9)", []),
        ("pass\nif __name__ == '__main__':\n    import other; open('notes.txt')", []),
    ],
)
def test_only_what_the_code_names_is_sent(line, needed):
    names = ["levels/a.txt", "levels/hard/b.txt", "7.map", "maze.txt", "helper.py", "parts/__init__.py"]
    write(dict.fromkeys(names, "") | {"parts/arm.py": "from . import hand", "parts/hand.py": "import helper"})
    write({"robot.py": ROBOT + line})
    assert sent() == {"robot.py", *needed}


def test_a_model_goes_with_its_parts_and_meshes_and_loads_from_the_copy(tmp_path):
    model = """<mujoco><compiler meshdir="../shapes"/><include file="parts/leg.xml"/>
        <!-- <include file="old.xml"/> -->
        <worldbody><body><joint name="j"/><geom type="mesh" mesh="leg"/></body></worldbody>
        <actuator><motor joint="j" ctrlrange="-1 1"/></actuator></mujoco>"""
    leg = '<mujoco><asset><mesh name="leg" file="left leg.obj"/></asset></mujoco>'
    write({"models/bot.xml": model, "models/parts/leg.xml": leg, "models/old.xml": ""})
    write({"shapes/left leg.obj": TETRAHEDRON, "shapes/unused.obj": TETRAHEDRON})
    project = project_of("InvertedPendulum-v5", env_kwargs={"xml_file": "models/bot.xml"})
    copy = Path(project.stage(tmp_path / "copy")["working_dir"])
    staged = {path.relative_to(copy).as_posix() for path in copy.rglob("*") if path.is_file()}
    assert staged == {"models/bot.xml", "models/parts/leg.xml", "shapes/left leg.obj"}
    assert gym.make("InvertedPendulum-v5", xml_file=str(copy / "models/bot.xml")).unwrapped.model.nmesh == 1


def test_a_urdf_model_and_a_config_file_name_more_files():
    urdf = '<robot><mesh filename="package://bot/meshes/arm.stl"/></robot>'
    write({"robot.py": ROBOT + "pass", "bot/arm.urdf": urdf, "bot/meshes/arm.stl": ""})
    write({"task.yaml": "# See notes.txt\nmodel: bot/arm.urdf\n"})
    expected = {"robot.py", "task.yaml", "bot/arm.urdf", "bot/meshes/arm.stl"}
    assert sent(env_kwargs={"config": "task.yaml"}) == expected


def test_secrets_stay_even_if_they_are_named(tmp_path):
    secrets = ["assets/.netrc", "assets/server.pem", "assets/credentials.json", "assets/hf_token.txt"]
    write(dict.fromkeys([*secrets, "assets/key.png", "assets/big.bin", "assets/.git/config"], ""))
    write({"assets/deploy": PRIVATE_KEY, ".gitignore": "*.bin", "assets/run/progress.csv": ""})
    write({"assets/run/checkpoints/step-000000000000.zip": "", "robot.py": ROBOT + "use('assets', '.env')"})
    Path("assets/link").symlink_to("../.ssh/id_rsa")
    Path("assets/up").symlink_to(tmp_path)
    project = project_of(env_kwargs={"folder": ".ssh"})
    assert project.files == [Path("assets/key.png"), Path("robot.py")]
    others = [".env", ".ssh/id_rsa", "assets/deploy", "assets/link", "assets/big.bin"]
    assert set(project.left_out) == set(map(Path, secrets + others))
    lines = project.describe("head:1").splitlines()
    assert lines[:4] == [
        f"Sending 2 of the files in {Path.cwd()} to head:1 (0.0 MB):",
        "  assets/key.png",
        "  robot.py",
        "Not sent: .env (hidden).",
    ]


def test_a_path_that_a_node_cannot_follow_is_named_and_not_sent():
    write({"robot.py": ROBOT + "pass", "../outside.txt": ""})
    paths = ["../outside.txt", str(Path("notes.txt").absolute())]
    project = project_of(env_kwargs={"paths": paths})
    assert (project.files, set(project.left_out)) == ([Path("robot.py")], set(map(Path, paths)))


def test_the_user_can_list_more_files():
    write({"robot.py": ROBOT + "open('.env')", EXTRA_LIST: "# For the nodes\n.env\n\ndata/m*\n"})
    write({"data/my.pem": ""})
    assert sent() == {"robot.py", ".env", "data/map.npy"}
    assert project_of().left_out == {Path("data/my.pem"): "named like a secret"}
    write({EXTRA_LIST: "dta/*.npy"})
    with pytest.raises(InputError, match=r"lists dta/\*.npy, which names no file"):
        project_of()


def test_factories_wrappers_and_networks_bring_what_they_use():
    wrapper = "import gymnasium as gym\nclass Shaped(gym.Wrapper): ..."
    write({"robot.py": ROBOT + "pass", "parts.py": wrapper, "net.py": "", "maze.txt": ""})
    robot = importlib.import_module("robot")

    def trunk(data):
        import net

        return net.layers(data)

    assert sent(lambda: robot.make(level="maze.txt"), trunk) == {"robot.py", "maze.txt", "net.py"}
    assert sent(functools.partial(robot.make, data=Path("maze.txt"))) == {"robot.py", "maze.txt"}
    assert sent("CartPole-v1", wrappers=["parts:Shaped"]) == {"parts.py"}
    assert project_of("CartPole-v1") is None


def test_a_scripts_own_class_brings_its_files_but_not_the_script():
    script = """
import gymnasium as gym
from acktr.config.fitting import make_task, settings_for
from acktr.cluster.project import Project, Work

MAP = "data/map.npy"

class Mine(gym.envs.registration.load_env_creator("gymnasium.envs.classic_control:CartPoleEnv")):
    def load(self):
        return open(MAP)

open("notes.txt").close()
task = make_task(Mine, {})
print(*Project.of([Work(task, settings_for(task, None, {}))]).files)
"""
    write({"script.py": script})
    assert subprocess.check_output([sys.executable, "script.py"], text=True).split() == ["data/map.npy"]


def test_too_much_is_refused_by_name(monkeypatch):
    write({"robot.py": ROBOT + "use('data')", "data/map.npy": "x" * 2000})
    monkeypatch.setattr(search, "MAX_UPLOAD_BYTES", 1000)
    with pytest.raises(InputError, match=r"such as data/map\.npy"):
        project_of()


def test_a_suites_run_is_sent_without_what_the_user_keeps_in_its_folder():
    own = ["run/progress.csv", "run/checkpoints/step-000000000080.zip"]
    write(dict.fromkeys([*own, "run/notes.txt", "run/video.mp4"], ""))
    assert remote._files_to_resume(RunFolder(Path("run"))) == list(map(Path, own))


def test_a_private_ray_asks_for_its_token_and_is_started_again_if_it_is_late(monkeypatch):
    modes = []

    def miss_the_time_limit(*_, **__):
        modes.append(connection.ray._raylet.get_authentication_mode())
        raise Exception("The current node timed out during startup.")

    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    connection.ray._raylet.Config.initialize("")
    monkeypatch.setattr(connection.ray, "init", miss_the_time_limit)
    with pytest.raises(TrainingError, match="did not start in 3 attempts: The current node timed out"):
        connection.connect(None, None)
    assert modes == [connection.ray._raylet.AuthenticationMode.TOKEN] * 3
    assert os.environ["RAY_AUTH_MODE"] == "disabled"
