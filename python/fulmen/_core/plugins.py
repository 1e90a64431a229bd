"""A Trainer's callbacks and loggers, as the engine gets them."""

import os
from typing import TYPE_CHECKING, Any

from .. import _engine, callbacks, loggers
from ..callbacks.built_in import BuiltInCallback
from .from_lightning import as_built_in
from .overrides import as_list, is_ours, lightning_classes, methods_replaced
from .settings import given_options
from .sides import CallbackSide, LoggerSide

if TYPE_CHECKING:
    from .call import Call


def is_a(plugin: Any, name: str) -> bool:
    """Whether it is of our class of that name, or of Lightning's."""
    return isinstance(plugin, getattr(callbacks, name, ())) or name in lightning_classes(plugin)


def with_default_callbacks(given: Any, wanted: dict[str, bool]) -> list[Any]:
    """`wanted` says for each kind whether the Trainer is to have one."""
    all_callbacks = as_list(given)
    for kind, is_wanted in wanted.items():
        has_one = any(is_a(callback, kind) for callback in all_callbacks)
        if has_one and not is_wanted and kind != "ModelSummary":
            raise _engine.Error(
                f"Trainer: callbacks has a {kind}, which an enable_ argument turns off; drop one of the two"
            )
        if is_wanted and not has_one:
            all_callbacks.append(getattr(callbacks, kind)())
    for callback in all_callbacks:
        as_built_in(callback)  # To fail early.
    return all_callbacks


def _writes_files(logger: Any) -> bool:
    """Whether it has a folder "save_dir/name/version"."""
    return isinstance(logger, loggers.FileLogger) or bool(
        {"CSVLogger", "TensorBoardLogger"} & set(lightning_classes(logger))
    )


def _own_version(logger: Any) -> int | str | None:
    """None if it only shows the version of an earlier run."""
    return None if getattr(logger, "_has_version_of_run", False) else logger._version


def _has_folder(logger: Any) -> bool:
    return _writes_files(logger) and logger.save_dir is not None


def _folder_of(logger: Any) -> tuple[str, str]:
    """Its root, and the name within that, which is empty for the next free one."""
    if "://" in str(logger.save_dir):
        raise _engine.Error(f"Trainer: a logger's save_dir is the URL {logger.save_dir}; use remote_dir")
    version = _own_version(logger)
    name = f"version_{version}" if isinstance(version, int) else version
    root = os.path.abspath(os.path.join(logger.save_dir, logger.name or ""))
    return os.path.split(root) if name == "" else (root, name or "")


class Plugins:
    def __init__(self, logger: Any) -> None:
        self.loggers: list[Any] = []
        self._unlisted: list[Any] = []
        self._replaced: list[Any] = []
        self._made: dict[int, tuple[Any, dict[str, Any], _engine.BuiltIn]] = {}
        self.set_loggers(logger)

    def set_loggers(self, given: Any) -> None:
        """Any logger brings those along from whose files `fulmen report` draws."""
        self.loggers = loggers.default_loggers() if given is None or given is True else as_list(given or None)
        self.loggers = list(map(self._ours_if_csv, self.loggers))
        kinds = {kind.__name__ for logger in self.loggers for kind in type(logger).__mro__}
        unlisted = [
            loggers.CSVLogger,
            loggers.SVGLogger,
            *([loggers.TensorBoardLogger] if given in (None, True) else []),
        ]
        self._unlisted = [kind() for kind in unlisted if self.loggers and kind.__name__ not in kinds]

    def all_loggers(self) -> list[Any]:
        return self.loggers + self._unlisted

    def _ours_if_csv(self, logger: Any) -> Any:
        """Lightning's CSVLogger would empty its file at a resume. From now on, it writes through ours."""
        if not lightning_classes(logger)[:1] == [type(logger).__name__] == ["CSVLogger"]:
            return logger
        ours = loggers.CSVLogger(logger.save_dir, logger.name, _own_version(logger), logger._prefix)
        logger._has_version_of_run = ours.version is None
        logger._experiment = ours.experiment
        self._replaced.append(logger)
        return ours

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_made": {}}

    def folder(self) -> tuple[str, str] | None:
        """The run's root and name, if a logger has them. The engine's loggers can write nowhere else."""
        folders = {logger: _folder_of(logger) for logger in self.loggers if _has_folder(logger)}
        needed = {folder for logger, folder in folders.items() if isinstance(logger, loggers.FileLogger)}
        if len(needed) > 1:
            raise _engine.Error(
                f"Trainer: the loggers have the folders {sorted(needed)}, and a run has one; "
                "give them the same save_dir, name and version"
            )
        return next(iter(needed or folders.values()), None)

    def _in_run_folder(self) -> list[Any]:
        """The loggers that write there. Those of Lightning's that have another root keep to that."""
        root = (self.folder() or ("", ""))[0]
        writers = filter(_writes_files, self.all_loggers() + self._replaced)
        return [logger for logger in writers if not _has_folder(logger) or _folder_of(logger)[0] == root]

    def release_versions(self) -> None:
        """Lets the run choose the versions that the loggers have taken for themselves."""
        for logger in self._in_run_folder():
            logger._has_version_of_run = True

    def enter_folder(self, log_dir: str) -> None:
        name = os.path.basename(log_dir)
        number = name.removeprefix("version_")
        for logger in self._in_run_folder():
            if logger._version is None:
                logger._has_version_of_run = True
            if getattr(logger, "_has_version_of_run", False):
                version = int(number) if number.isdigit() and number != name else name
                is_lightnings = logger not in self._replaced and not isinstance(logger, loggers.FileLogger)
                if is_lightnings and version != logger._version:
                    logger._experiment = None  # It writes to the folder of an earlier run.
                logger._version = version
        for logger in self.all_loggers():
            if isinstance(logger, loggers.BuiltInLogger):
                logger.enter_folder(log_dir)

    def _built_in(self, plugin: Any, kind: str, options: dict[str, Any]) -> _engine.BuiltIn:
        """It keeps its state from one call to the next, as long as its options stay."""
        options = given_options(options)
        if id(plugin) not in self._made or self._made[id(plugin)][1] != options:
            self._made[id(plugin)] = (plugin, options, _engine.BuiltIn(kind, options))
        return self._made[id(plugin)][2]

    def add_to(self, call: "Call", all_callbacks: list[Any]) -> None:
        for callback in all_callbacks:
            if (ours := as_built_in(callback)) is None:
                call.callbacks.append(CallbackSide(call, callback))
            else:
                call.callbacks.append(self._built_in(callback, ours.kind, ours.options(call)))
                call.callbacks += [
                    _engine.BuiltIn(kind, given_options(options)) for kind, options in ours.companions()
                ]
        for logger in self.all_loggers():
            if not isinstance(logger, loggers.BuiltInLogger):
                call.loggers.append(LoggerSide(call, logger))
            elif replaced := methods_replaced(logger, is_ours):
                raise _engine.Error(
                    f"{type(logger).__name__} overrides {', '.join(replaced)} of a logger that runs in "
                    "the engine; derive from Logger instead"
                )
            else:
                call.loggers.append(logger.built_in)

    def publish(self, log_dir: str | None) -> None:
        """Gives the user's objects the attributes that the engine's now have."""
        for plugin, _, built_in in self._made.values():
            if isinstance(ours := as_built_in(plugin), BuiltInCallback):
                vars(plugin).update(ours.attributes(built_in, log_dir))

    def close_experiments(self) -> None:
        for logger in self.loggers:
            if isinstance(logger, loggers.TensorBoardLogger):
                logger.close_experiment()

    def end_call(self, log_dir: str | None, has_forked: bool) -> None:
        """The caller of ddp_spawn hears of the folder only now."""
        if log_dir is not None:
            self.enter_folder(log_dir)
        for logger in self.all_loggers():
            if isinstance(logger, loggers.BuiltInLogger):
                logger.end_call(has_forked)
        self.publish(log_dir)

    def in_python(self, all_callbacks: list[Any]) -> list[Any]:
        own_callbacks = [callback for callback in all_callbacks if as_built_in(callback) is None]
        return own_callbacks + [
            logger for logger in self.loggers if not isinstance(logger, loggers.BuiltInLogger)
        ]
