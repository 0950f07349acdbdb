"""Running the build's programs as an ordinary user, who may not be able to read the build's folder.

    job.start(*nobody("tillite-server"), host=host)
"""
import os
import pathlib
import shutil

NOBODY = 65534


class Unprivileged:
    """Called with a command, it gives the command that runs a copy of the program with no capability at all."""

    def __init__(self, build, folder):
        self.build = build
        self.folder = pathlib.Path(folder)
        self.folder.chmod(0o755)
        for library in [*build.glob("stack/*.so*"), *build.glob("stack/ibverbs/*.so*"), *build.glob("ps/*.so*")]:
            if library.is_file():
                self._copy(library)

    def _copy(self, path):
        """The copy keeps its place in the tree, from which a program finds the libraries."""
        place = path.relative_to(self.build)
        if not (self.folder / place).exists():
            (self.folder / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, self.folder / place)
            for part in [place, *place.parents]:
                (self.folder / part).chmod(0o755)
        return self.folder / place

    def __call__(self, program, *arguments, user=NOBODY):
        copy = self._copy(pathlib.Path(program) if os.path.isabs(program) else self.build / "apps" / program)
        return ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups", "--no-new-privs", "--inh-caps=-all",
                "--bounding-set=-all", "--", copy, *arguments]

    def make_folder(self):
        """A new folder that the user can write to."""
        folder = self.folder / f"files-{len(list(self.folder.iterdir()))}"
        folder.mkdir()
        os.chown(folder, NOBODY, NOBODY)
        return folder
