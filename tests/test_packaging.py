import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_a_wheel_holds_common_as_a_subpackage_beside_a_users_own(tmp_path):
    source, site, project = (tmp_path / name for name in ("source", "site", "project"))
    shutil.copytree(
        ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "tests", "build", "*.egg-info")
    )
    install = ["install", "--quiet", "--no-deps", "--no-build-isolation", "--target", site, source]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    assert not (site / "common").exists()

    (project / "common").mkdir(parents=True)
    (project / "common/__init__.py").write_text("OWNER = 'user'")
    script = f"""
import sys; sys.path.insert(1, {str(site)!r})
import common, acktr.agent, acktr.common.task as task
print(common.OWNER, task.__file__)"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=project, text=True)
    assert output.split() == ["user", str(site / "acktr/common/task.py")]
    packaged, written = ({p.relative_to(r) for p in r.glob("acktr/**/*.py")} for r in (site, ROOT))
    assert written <= packaged
