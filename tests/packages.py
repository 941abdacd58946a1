import subprocess
import sys


def install(*arguments):
    pip = "pip install --quiet --disable-pip-version-check --no-warn-conflicts -c constraints.txt"
    subprocess.run([sys.executable, "-m", *pip.split(), *map(str, arguments)], check=True)
