"""Puts predict.py into the wheel. Cog needs it at the root, and git holds it only there."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithPredictor(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            self.copy_file("predict.py", str(Path(self.build_lib, "tokenmill", "predict.py")))


setup(cmdclass={"build_py": BuildWithPredictor})
