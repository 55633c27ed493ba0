"""Kernels as files that a user can edit: GINGHAM_DUMP writes them, and GINGHAM_LOAD reads them."""

import re
from pathlib import Path

from gingham.base.errors import SettingError
from gingham.base.files import replace_file
from gingham.base.messages import printable, say_once
from gingham.base.settings import Settings
from gingham.devices.driver import KernelDriver
from gingham.graph.fragment import Fragment
from gingham.kernels.variant import Workaround
from gingham.runtime.compiled_kernel import CompiledKernel

SUFFIXES = {".cl", ".wgsl", ".spvasm"}


class KernelFiles:
    def __init__(self, settings: Settings, driver: KernelDriver) -> None:
        self._dump, self._load = settings.dump, settings.load
        self._suffix, self._comment = driver.suffix, driver.comment
        self.in_use = bool(self._dump or self._load)
        self._names: set[str] = set()
        """What each kernel so far is called as a file."""

    def load_or_dump(self, fragment: Fragment, kernel: CompiledKernel) -> None:
        self._names.add(name := kernel.entry.name + self._suffix)
        may_load = Workaround.UNEDITED not in kernel.variant
        if self._load and may_load and (self._load / name).exists():
            _apply_edit(self._load / name, _header(fragment, kernel, self._comment), kernel)
        elif self._dump:
            text = _header(fragment, kernel, self._comment) + kernel.source
            try:
                replace_file(self._dump / name, text.encode())
            except OSError as error:
                raise SettingError(
                    f"Cannot write to GINGHAM_DUMP: {error}. Name a writable folder."
                ) from None

    def mention_unused(self) -> None:
        if not self._load:
            return
        files = [x for x in self._load.glob("*") if x.suffix in SUFFIXES]
        # Those for another API may serve another device, unless they are all there is.
        given = {x.name for x in [x for x in files if x.suffix == self._suffix] or files}
        if unused := sorted(given - self._names):
            others = f" and {len(unused) - 1} more" * (len(unused) > 1)
            say_once(
                f"no kernel of this run matched {unused[0]}{others} in {self._load}. Names change "
                "with the program, the API, the checks and gingham's version: dump again with GINGHAM_DUMP."
            )


def _apply_edit(path: Path, header: str, kernel: CompiledKernel) -> None:
    """Another version may have given a kernel of this name other groups, for which it was edited."""
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    stated = re.findall(r"^(?://|;) (Launched as \S+ groups of \d+)", text, re.MULTILINE)
    if stated and stated[-1] != _geometry(kernel):
        say_once(
            f"not using {path}, which was written for other groups than this version of gingham "
            "launches. Dump it again with GINGHAM_DUMP, to another folder, and repeat the edit."
        )
        return
    kernel.edited = text != header + kernel.source
    kernel.source = text + "\n"
    if kernel.edited:
        say_once(f"using {path}")


def _geometry(kernel: CompiledKernel) -> str:
    return f"Launched as {kernel.groups} groups of {kernel.entry.group_size}"


def _header(fragment: Fragment, kernel: CompiledKernel, comment: str) -> str:
    """Says what a dumped kernel is for. A backslash or trigraph could join the next line to a comment."""
    lines = list(dict.fromkeys(map(str, fragment.locations())))
    lines.append(f"{_geometry(kernel)}. {kernel.variant}")
    return "".join(
        f"{comment} {printable(line).replace(chr(10), ' ').strip()} ;\n" for line in lines
    )
