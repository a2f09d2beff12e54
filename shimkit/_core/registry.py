"""Answers every "which patches?": by id, by group, by library and by target module.

Our own ids are read off file names (`a-b-c` lives in `patches/a/b_c.py`), so a library's patch
files load only once that library is imported. Outside patches come in through `add_pack`.
"""

import os

from shimkit._core.errors import describe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from shimkit._core.patch import Patch


class Library:
    """A library that patches are for.

    `tested` is the newest release that our patches have run on, and is empty for a library that
    only a pack knows. `packages` lists the import names, where there are several. `version_file`,
    relative to the package, is for a library whose `__version__` is set late or copied from
    metadata that may describe another copy. `state_changes` lists the releases that cannot resume
    every state that the releases before them saved. `not_covered` names, by topic, the common uses
    that stay faulty with every patch on.
    """

    def __init__(
        self,
        name: str,
        tested: str = "",
        packages: "tuple[str, ...]" = (),
        version_file: str = "",
        state_changes: "tuple[str, ...]" = (),
        not_covered: "dict[str, str] | None" = None,
    ) -> None:
        self.name = name
        self.tested = tested
        self.packages = packages or (name,)
        self.version_file = version_file
        self.state_changes = state_changes
        self.not_covered = not_covered or {}


class Catalogue:
    """The patches that ship with shimkit: a package with one folder for each library."""

    def __init__(
        self,
        package: str,
        folder: str,
        libraries: "list[Library]",
        groups: "list[str]",
        retired: "dict[str, str]",
    ) -> None:
        self.package = package
        self.folder = folder
        self.libraries = libraries
        self.groups = groups
        self.retired = retired


class Registry:
    catalogue: Catalogue

    def __init__(self) -> None:
        # Why a patch file, or a pack, could not be loaded: by id, and by module name.
        self.broken_files: dict[str, str] = {}
        self.broken_packs: dict[str, str] = {}
        self._files: dict[Library, dict[str, str]] = {}
        self._loaded: dict[str, Patch] = {}
        self._from_packs: dict[str, Patch] = {}

    def libraries(self) -> "list[Library]":
        outside = [patch.library for patch in list(self._from_packs.values())]
        return list(dict.fromkeys([*self.catalogue.libraries, *outside]))

    def library_of(self, package: str) -> "Library | None":
        return next((each for each in self.libraries() if package in each.packages), None)

    def ids_of(self, library: Library) -> "list[str]":
        """List a library's ids, also those of broken files, without loading any."""
        outside = [p.id for p in list(self._from_packs.values()) if p.library is library]
        return [*self._files_of(library), *outside]

    def known_ids(self) -> "set[str]":
        """Return the ids of today, and every id that was ever released."""
        return set(self.catalogue.retired).union(*map(self.ids_of, self.libraries()))

    def groups(self) -> "set[str]":
        return {*self.catalogue.groups, *(p.group for p in self._from_packs.values())} - {""}

    def knows(self, pattern: str) -> bool:
        """Say whether `pattern` names anything, without loading any patch."""
        return pattern in self.groups() or bool(self.matching_ids(pattern))

    def matching_ids(self, pattern: str) -> "set[str]":
        if pattern in self.groups():
            return {patch.id for patch in self.all_patches() if patch.group == pattern}
        if is_one_id(pattern):
            return self.known_ids() & {pattern}
        return {patch_id for patch_id in self.known_ids() if matches(pattern, patch_id)}

    def patches_of(self, library: Library) -> "list[Patch]":
        """Load a library's patches. A file that fails is left out, and noted in `broken_files`."""
        for patch_id, module in self._files_of(library).items():
            if patch_id not in self._loaded and patch_id not in self.broken_files:
                self._load(library, patch_id, module)
        return [self._loaded[each] for each in self.ids_of(library) if each in self._loaded]

    def all_patches(self) -> "list[Patch]":
        return [patch for library in self.libraries() for patch in self.patches_of(library)]

    def patches_on(self, module: str) -> "list[Patch]":
        """Return the loaded patches, of any library, that wrap something in `module`."""
        return [patch for patch in list(self._loaded.values()) if module in patch.modules]

    def loaded(self, patch_id: str) -> "Patch | None":
        return self._loaded.get(patch_id)

    def dependants_of(self, patch_id: str) -> "list[Patch]":
        """Return the loaded patches that require this one, directly or through others."""
        patches = [patch for patch in list(self._loaded.values()) if patch.requires]
        ids = [patch_id]
        for required in ids:
            ids += [p.id for p in patches if required in p.requires and p.id not in ids]
        return [self._loaded[each] for each in ids[1:]]

    def is_outside(self, patch: "Patch") -> bool:
        return patch.id in self._from_packs

    def add_pack(self, patches: "Sequence[Patch]") -> None:
        """Take in all the patches of a pack, or raise and take in none."""
        new = [p for p in dict.fromkeys(patches) if self._loaded.get(p.id) is not p]
        taken = {"all", *self.known_ids(), *self.groups(), *(patch.group for patch in new)}
        for patch in new:
            if patch.id in taken:
                raise ValueError(f"the name {patch.id!r} is already taken")
            if not patch.targets:
                raise ValueError(f"{patch.id} wraps nothing: use @PATCH.wraps(module, function)")
            taken.add(patch.id)
        for patch in new:
            package = patch.targets[0].module.partition(".")[0]
            patch.library = self.library_of(package) or Library(package)
            self._loaded[patch.id] = self._from_packs[patch.id] = patch

    def _load(self, library: Library, patch_id: str, module: str) -> None:
        # Not `__import__`, which waits for a thread that is still importing shimkit itself.
        from importlib import import_module

        try:
            patch = import_module(module).PATCH
            if patch.id != patch_id:
                raise ValueError(f"{module} holds {patch.id}")
        except (Exception, SystemExit) as error:  # noqa: BLE001 - one file must not take the rest
            self.broken_files[patch_id] = describe(error)
        else:
            patch.library = library
            self._loaded[patch_id] = patch

    def _files_of(self, library: Library) -> "dict[str, str]":
        """Map each of our ids for `library` to its module."""
        if library not in self.catalogue.libraries:
            return {}
        if library not in self._files:
            package = f"{self.catalogue.package}.{library.name}"
            names = _modules_in(os.path.join(self.catalogue.folder, library.name))
            files = {
                f"{library.name}-{name}".replace("_", "-"): f"{package}.{name}"
                for name in sorted(names)
                if name[0].isalpha()
            }
            if not names:  # The ids are unknown, so one entry stands for them all.
                files = {f"{library.name}-*": package}
                self.broken_files[f"{library.name}-*"] = f"{package} is missing from this install"
            self._files[library] = files
        return self._files[library]


def is_applied(patch_id: str) -> bool:
    """Say whether a patch is in force in this process. One that no longer exists is not."""
    patch = REGISTRY.loaded(patch_id)
    return patch is not None and patch.is_applied


def is_one_id(pattern: str) -> bool:
    return pattern != "all" and "*" not in pattern and "?" not in pattern


def matches(pattern: str, patch_id: str) -> bool:
    """Say whether `pattern`, which is an id, a glob or `all`, names an id."""
    if pattern == "all" or is_one_id(pattern):
        return pattern in ("all", patch_id)
    import fnmatch

    return fnmatch.fnmatchcase(patch_id, pattern)


def _modules_in(folder: str) -> "set[str]":
    try:
        files = [name.partition(".") for name in os.listdir(folder)]
    except OSError:  # Inside a zip file, perhaps. pkgutil knows those, but is slow to import.
        import pkgutil

        return {module.name for module in pkgutil.iter_modules([folder])}
    return {name for name, _, suffix in files if name.isidentifier() and suffix in ("py", "pyc")}


REGISTRY = Registry()
