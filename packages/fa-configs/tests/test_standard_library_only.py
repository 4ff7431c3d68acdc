import subprocess
import sys
from pathlib import Path

import fa_configs


def test_every_module_imports_without_site_packages(tmp_path):
    package = Path(fa_configs.__file__).parent
    (tmp_path / package.name).symlink_to(package)
    imports = "; ".join(f"import fa_configs.{path.stem}" for path in package.glob("[a-z]*.py"))
    result = subprocess.run(
        [sys.executable, "-S", "-E", "-c", imports], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
