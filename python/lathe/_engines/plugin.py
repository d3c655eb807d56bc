"""Installs a plug-in's parts, and chooses lathe or the engine for each form of call."""

import inspect
from collections.abc import Callable, Hashable, Iterable
from dataclasses import fields
from importlib import import_module
from logging import Logger
from typing import Any, TypeVar

import torch

import lathe

Result = TypeVar("Result")


class Unfit(Exception):
    """Why lathe must leave something to the engine."""


class Plugin:
    def __init__(self, engine: str, log: Logger) -> None:
        self.engine, self._log = engine, log
        self._verdicts: dict[Hashable, bool] = {}
        self._warnings: set[str] = set()
        self._summary = ""

    def install(self, version: str, parts: dict[str, str]) -> None:
        """`parts` maps what each replaces to its module, which has a function `install`."""
        installed = []
        for what, module in parts.items():
            try:
                import_module(module).install(self)
                installed.append(what)
            except Exception as error:  # another release may differ in any way
                self.decline(what, error)
        served = ", ".join(installed)
        self._summary = f"lathe {lathe.__version__} replaces in {self.engine} {version}: {served}."

    def decline(self, what: str, cause: Exception | str) -> None:
        """Warns once for each cause."""
        if torch.compiler.is_compiling():
            return
        is_ours = isinstance(cause, str | Unfit | lathe.Error)
        reason = f"{cause}" if is_ours else f"{type(cause).__name__}: {cause}"
        warning = f"lathe leaves {what} to {self.engine}: {reason}"
        if warning not in self._warnings:
            self._warnings.add(warning)
            self._log.warning(warning)

    def admits(self, what: str, form: Hashable, vet: Callable[[], object]) -> bool:
        """The first time, `vet` loads the form's kernels and compares lathe with the engine."""
        verdict = self._verdicts.get(form)
        if verdict is not None:
            return verdict
        # The engines load plug-ins before they set up their logs, so this has waited till now.
        if self._summary:
            self._log.info(self._summary)
            self._summary = ""
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # type: ignore[no-untyped-call]
            self.decline(what, "its first call came while a graph was being captured")
            return False
        try:
            with torch.no_grad():
                vet()
            verdict = True
        except Exception as error:
            self.decline(what, error)
            verdict = False
        self._verdicts[form] = verdict
        return verdict

    def serve(
        self,
        what: str,
        form: Hashable,
        vet: Callable[[], None],
        ours: Callable[[], Result],
        theirs: Callable[[], Result],
    ) -> Result:
        """For a call of one op, which changes nothing if lathe refuses it."""
        if self.admits(what, form, vet):
            try:
                return ours()
            except lathe.Error as error:
                if error.status not in ("invalid_argument", "not_cached", "unsupported"):
                    raise
                self.decline(what, error)
        return theirs()


def parameters_of(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def require_signature(function: Callable[..., Any], expected: str) -> None:
    found = " ".join(parameters_of(function))
    if found != expected:
        raise Unfit(f"{function.__qualname__} takes ({found}), and lathe knows ({expected})")


class NewFields:
    """Fields of a batch's metadata that lathe does not know. One may ask for a new feature."""

    def __init__(self, metadata_class: Any, known: str) -> None:
        self._defaults = {
            field.name: field.default
            for field in fields(metadata_class)
            if field.name not in known.split()
        }

    def set_in(self, metadata: Any) -> list[str]:
        return [n for n, default in self._defaults.items() if getattr(metadata, n) is not default]

    def are_unset(self, plugin: Plugin, what: str, metadata: Any) -> bool:
        if names := self.set_in(metadata):
            plugin.decline(what, f"a batch has {', '.join(names)}, which lathe does not know")
        return not names

    def accept(self, compared: Iterable[Any]) -> None:
        """The fields that were set where lathe and the engine agreed."""
        for metadata in compared:
            for name in self.set_in(metadata):
                del self._defaults[name]
