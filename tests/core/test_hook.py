import pytest

ANSWER = "from toy import core; print(core.answer())"


@pytest.mark.parametrize(
    "imports",
    [
        "import shimkit, toy.core",
        "import toy.core, shimkit",
        "import toy, shimkit, toy.core",
        "import shimkit, toy.core, importlib; importlib.reload(toy.core)",
        "import shimkit, toy.core, importlib; importlib.reload(toy)",
        "import shimkit, toy.core, importlib; importlib.reload(shimkit); shimkit.enable('toy-fix')",
        "import shimkit, toy.core, sys; del sys.modules['toy.core'], toy.core",
        "import shimkit, importlib.util; importlib.util.find_spec('toy.core')",
        "import shimkit, toy.core, sys\n"
        "for name in [name for name in sys.modules if 'shimkit' in name]: del sys.modules[name]\n"
        "import shimkit",
    ],
)
def test_a_patch_applies_once_however_the_imports_go(toy, imports):
    assert toy.output(f"{imports}\n{ANSWER}") == ["wrong+fix"]


def test_arming_loads_almost_nothing(toy):
    loaded = toy.output(
        "import sys; old = set(sys.modules); import shimkit; print(*sys.modules.keys() - old)"
    )
    assert set(loaded) == {
        "shimkit",
        "shimkit._core",
        "shimkit._core.errors",
        "shimkit._core.hook",
        "shimkit._core.arming",
        "shimkit._core.registry",
        "shimkit.patches",
    }


def test_status_imports_no_library(toy):
    assert toy.output("import shimkit, sys; shimkit.status(); print('toy' in sys.modules)") == [
        "False"
    ]


def test_the_module_keeps_its_real_loader(toy):
    code = """
        import shimkit, toy.core as core
        print(type(core.__loader__).__name__, core.__spec__.loader is core.__loader__)
    """
    assert toy.output(code) == ["SourceFileLoader", "True"]


def test_a_circular_import_that_binds_the_function_early(toy):
    toy.append("toy/core.py", "import toy.user")
    toy.write("toy/user.py", "from toy.core import answer as early")
    assert toy.output("import shimkit, toy.core; print(toy.user.early())") == ["wrong+fix"]


def test_shimkit_imported_by_the_half_built_target(toy):
    toy.write(
        "toy/core.py",
        "import shimkit\nshimkit.status()\n" + (toy.folder / "toy/core.py").read_text(),
    )
    code = f"{ANSWER}; print(type(core.__spec__).__module__)"
    assert toy.output(code) == ["wrong+fix", "_frozen_importlib"]


def test_a_failed_import_keeps_its_error_and_a_retry_is_patched(toy):
    toy.append("toy/core.py", "import os\nif not os.environ.get('READY'): raise OSError('not yet')")
    code = f"""
        import os, shimkit
        try:
            import toy.core
        except OSError as error:
            print(error)
        os.environ["READY"] = "1"
        {ANSWER}
    """
    assert toy.output(code) == ["not", "yet", "wrong+fix"]


def test_imports_and_switches_from_many_threads(toy):
    toy.append("toy/core.py", "import time; time.sleep(0.05)")
    code = """
        import sys, threading
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-6)
        start = threading.Barrier(8)
        def work(index):
            start.wait()
            if index % 2:
                import toy.core
            import shimkit
            shimkit.enable("toy-fix")
            import toy.core
        list(ThreadPoolExecutor(8).map(work, range(8)))
    """
    for _ in range(3):
        assert toy.output(f"{code}    {ANSWER}") == ["wrong+fix"]


OTHER_FINDERS = {
    "wrapt": "import wrapt; wrapt.register_post_import_hook(lambda m: print('theirs'), 'toy.core')",
    "greedy": """
import importlib.machinery, sys
class Greedy:
    def find_spec(self, name, path=None, target=None):
        if name == "toy.core": print("theirs")
        return importlib.machinery.PathFinder.find_spec(name, path) if name[:3] == "toy" else None
sys.meta_path.insert(0, Greedy())
""",
}


@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize("name", OTHER_FINDERS)
def test_other_finders_in_either_order(toy, name, ours_first):
    toy.append("toy/core.py", "import colorsys")
    steps = ["import shimkit", OTHER_FINDERS[name]]
    code = "\n".join([*(steps if ours_first else steps[::-1]), ANSWER])
    assert toy.output(code) == ["theirs", "wrong+fix"]


def test_a_lazy_module_is_not_woken(toy):
    toy.write("sleeper.py", "print('woken')")
    code = f"""
        import importlib.util, sys, toy.core
        spec = importlib.util.find_spec("sleeper")
        spec.loader = importlib.util.LazyLoader(spec.loader)
        sys.modules["sleeper"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sleeper"])
        import shimkit
        {ANSWER}
    """
    assert toy.output(code) == ["wrong+fix"]


def test_another_thread_imports_the_library_while_shimkit_is_arming(toy):
    toy.append("shimkit/_core/settings.py", "import time; time.sleep(0.1)")
    code = f"""
        import sys, threading, time
        def other():
            while "shimkit._core.settings" not in sys.modules:
                time.sleep(0.001)
            import toy.core
        thread = threading.Thread(target=other)
        thread.start()
        import shimkit
        thread.join()
        {ANSWER}
    """
    assert toy.output(code, SHIMKIT_ENABLE="toy-extra") == ["wrong+fix+extra"]


@pytest.mark.parametrize("before", ["", "import shimkit"])
def test_a_finder_that_is_put_first_and_popped_again(toy, before):
    code = f"""
        import sys
        {before}
        class Theirs:
            def find_spec(self, *args): return None
        sys.meta_path.insert(0, Theirs())
        import colorsys, shimkit
        print(type(sys.meta_path.pop(0)).__name__)
        {ANSWER}
    """
    assert toy.output(code) == ["Theirs", "wrong+fix"]


def test_a_lazily_imported_library_sleeps_on_and_is_patched_when_it_wakes(toy):
    toy.append("toy/__init__.py", "print('woken')\nfrom toy import core")
    code = """
        import importlib.util, sys
        spec = importlib.util.find_spec("toy")
        spec.loader = importlib.util.LazyLoader(spec.loader)
        toy = sys.modules["toy"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(toy)
        import shimkit
        print("armed")
        print(toy.core.answer())
    """
    assert toy.output(code) == ["armed", "woken", "wrong+fix"]


def test_a_fork_while_another_thread_holds_the_engines_lock(toy):
    code = f"""
        import os, signal, threading, time, warnings, shimkit, toy.core
        from shimkit._core.slot import LOCK
        warnings.simplefilter("ignore", DeprecationWarning)
        is_held = threading.Event()
        def hold():
            with LOCK:
                is_held.set()
                time.sleep(0.3)
        threading.Thread(target=hold).start()
        is_held.wait()
        if os.fork() == 0:
            signal.alarm(20)
            shimkit.disable("toy-fix")
            {ANSWER}
        else:
            os.wait()
    """
    assert toy.output(code) == ["wrong"]


@pytest.mark.parametrize("imports", ["toy.core, other", "other, toy.core"])
def test_patches_of_two_libraries_on_one_module(toy, imports):
    toy.append("shimkit/patches/__init__.py", 'LIBRARIES.append(Library("other", "1.0"))')
    toy.write("other/__init__.py", "__version__ = '1.0'")
    fix = (toy.folder / "shimkit/patches/toy/fix.py").read_text()
    toy.write("shimkit/patches/other/__init__.py", "")
    toy.write("shimkit/patches/other/fix.py", fix.replace("toy-", "other-").replace("+fix", "+two"))
    code = f"import shimkit, {imports}; {ANSWER}; print(*(r.state for r in shimkit.status()))"
    assert toy.output(code) == ["wrong+fix+two", "opt-in", "applied", "applied"]
    assert toy.output(f"import shimkit; shimkit.status(); {ANSWER}") == ["wrong+fix"]
