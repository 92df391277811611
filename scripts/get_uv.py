"""Install uv into the given folder, with whatever this Python has to offer."""

import subprocess
import sys


def succeeds(*command: str) -> bool:
    return subprocess.run(command, check=False).returncode == 0


def main(folder: str) -> None:
    # Debian's Python comes without `ensurepip`, and many others come without pip.
    if succeeds(sys.executable, "-m", "pip", "install", "--quiet", "--target", folder, "uv"):
        return
    made = succeeds(sys.executable, "-m", "venv", "--clear", folder)
    if not (made and succeeds(f"{folder}/bin/python", "-m", "pip", "install", "--quiet", "uv")):
        sys.exit("Could not install uv. Install uv, or pip (Debian: python3-pip), and try again.")


if __name__ == "__main__":
    main(sys.argv[1])
