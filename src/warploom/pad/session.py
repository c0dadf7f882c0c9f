"""One open page: its builds so far, and the work that keeps it up to date.

The page says what it wants compiled (`compile`) and how it wants that shown (`show`). Each such
message cancels the work that it makes stale. Each listing, and the resources, go out on their own
as soon as they are ready.
"""

from __future__ import annotations

import asyncio
import base64
import time
import traceback
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

from warploom.errors import ArgumentError, WarploomError
from warploom.listing.diagnostics import from_error
from warploom.listing.stripping import Stripped
from warploom.pad import documents, jobs, running, sass_sources
from warploom.pad.build import Build
from warploom.pad.documents import Document, Shown, View
from warploom.pad.messages import Message
from warploom.pad.request import Assembly, Request, Translation
from warploom.pad.watched import WatchedFile
from warploom.pad.worker import Worker
from warploom.toolchain.demangling import demangle

ALL_KERNELS = "*"
KEPT_BUILDS = 6
MOST_PANES = 4
WATCH_SECONDS = 0.25


class Workers(NamedTuple):
    """Apart, so that a slow disassembly or a kernel that hangs never holds up the next PTX."""

    front: Worker
    back: Worker
    gpu: Worker


class Session:
    def __init__(
        self,
        send: Callable[[Document], Awaitable[None]],
        workers: Workers,
        file: WatchedFile | None,
    ) -> None:
        self._send, self._workers, self._file = send, workers, file
        self._builds: list[Build] = []
        """Those that got as far as PTX, the newest last."""
        self._pinned: Build | None = None
        self._failed = False
        self._view, self._against = View(), "previous"
        self._stages: tuple[str, ...] = ("ptx", "sass")
        self._shown: dict[str, Shown] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._assembling = asyncio.Lock()
        self._start("gpu", self._find_gpu())
        if file:
            self._start("watch", self._watch(file))

    def receive(self, text: str) -> None:
        self._start(f"message {time.monotonic_ns()}", self._dispatch(text))

    async def close(self) -> None:
        tasks = list(self._tasks.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _start(self, name: str, work: Coroutine[Any, Any, None]) -> None:
        """In place of any work of that name that is still going on."""
        if stale := self._tasks.get(name):
            stale.cancel()
        task = self._tasks[name] = asyncio.create_task(work)
        task.add_done_callback(partial(self._finished, name))

    def _finished(self, name: str, task: asyncio.Task[None]) -> None:
        """A fault of ours must not leave the page waiting without a word."""
        if self._tasks.get(name) is task:
            del self._tasks[name]
        if not task.cancelled() and (error := task.exception()) and name != "fault":
            traceback.print_exception(error)
            self._start("fault", self._refuse(f"Warploom failed with {error!r}"))

    async def _refuse(self, message: str) -> None:
        await self._send({"type": "refused", "message": message})

    async def _dispatch(self, text: str) -> None:
        try:
            message = Message.parse(text)
            match message.get("type", ""):
                case "compile":
                    self._start("compile", self._compile(message, message.get("revision", 0)))
                case "show":
                    self._view, self._against = message.view(), message.get("against", "previous")
                    self._stages = message.texts("stages")[:MOST_PANES]
                    self._start("show", self._show())
                case "pin":
                    self._pinned = self._builds[-1] if self._builds else None
                case "forget":
                    self._builds, self._pinned = [], None
                    self._start("show", self._show())
                case "relatives":
                    await self._relatives(message)
                case "save":
                    await self._save(message)
                case "edit":
                    await self._edit()
                case "run":
                    self._start("run", self._run(message))
                case other:
                    raise ArgumentError(f"unknown message {other[:60]!r}")
        except WarploomError as error:
            await self._refuse(error.message)

    async def _compile(self, message: Message, revision: int) -> None:
        started, file = time.perf_counter(), ""
        try:
            request = message.request(
                self._file.path if self._file and message.get("is_file", False) else None
            )
            file = request.file
            if not message.get("force", False) and await self._only_moved(request, revision):
                return
            translation = await self._workers.front.call(jobs.translate, request, precompile=True)
            build = Build(request, translation, translation.assembly, revision)
            symbols = await asyncio.to_thread(build.symbols) if translation.stages else []
        except WarploomError as error:
            translation, symbols = Translation(diagnostics=[from_error(error, file)]), []
        self._failed = not translation.stages
        if translation.stages:
            self._builds = [*self._builds, build][-KEPT_BUILDS:]
        kernels = [[name, name] for name in translation.kernels]
        await self._send(
            {
                "type": "built",
                "revision": revision,
                "succeeded": not self._failed,
                "compiler": translation.compiler,
                "seconds": time.perf_counter() - started,
                "stages": translation.stages,
                "kernels": kernels or [[symbol, demangle(symbol)] for symbol in symbols],
                "kernel": translation.kernel,
                "sizes": translation.sizes,
                "diagnostics": documents.diagnostics(translation.diagnostics, file),
            }
        )
        # Where the kernel on show has gone, the page picks another, and then asks.
        if not self._failed and (not symbols or self._view.symbol in (*symbols, ALL_KERNELS)):
            self._start("show", self._show())

    async def _only_moved(self, request: Request, revision: int) -> bool:
        """If the last build will do, tell the page where its lines are now."""
        last = self._builds[-1] if self._builds and not self._failed else None
        if not last or replace(request, source="") != replace(last.request, source=""):
            return False
        stripped = await asyncio.to_thread(Stripped, request.source, request.language)
        if stripped.key != last.stripped.key:
            return False
        moves = last.stripped.moves_to(stripped)
        await self._send(
            {"type": "moved", "revision": revision, "build": last.revision, "moves": moves}
        )
        return True

    async def _show(self) -> None:
        if self._builds:
            build = self._builds[-1]
            stages = [
                name for name in dict.fromkeys(self._stages) if name in build.translation.stages
            ]
            await asyncio.gather(
                self._resources(build), *(self._listing(build, name) for name in stages)
            )

    async def _listing(self, build: Build, stage: str) -> None:
        answer = {"type": "listing", "stage": stage, "build": build.revision}
        try:
            if not await self._prepare(build, stage):
                return await self._send(answer | {"type": "no listing", "message": ""})
            earlier = self._earlier(build, lambda each: stage != "sass" or each.has(stage))
            if self._against == "nothing" or not (earlier and await self._prepare(earlier, stage)):
                earlier = None
            shown = await asyncio.to_thread(Shown, build, earlier, stage, self._view)
            document = await asyncio.to_thread(shown.document)
        except WarploomError as error:
            return await self._send(answer | {"type": "no listing", "message": error.message})
        self._shown[stage] = shown
        return await self._send(answer | document)

    async def _resources(self, build: Build) -> None:
        assembly = await self._assemble(build)
        earlier = self._earlier(build, lambda each: bool(each.assembly and each.assembly.cubin))
        await self._send(
            {
                "type": "resources",
                "build": build.revision,
                "succeeded": bool(assembly.cubin),
                "kernels": documents.resources(build, earlier, self._view),
                "diagnostics": documents.diagnostics(assembly.diagnostics, build.request.file),
            }
        )

    def _earlier(self, build: Build, was_shown: Callable[[Build], bool]) -> Build | None:
        """What a build is compared with. One that was dropped before it was seen does not count."""
        if self._against == "pinned":
            return self._pinned
        return next(
            (each for each in self._builds[::-1] if each is not build and was_shown(each)), None
        )

    async def _prepare(self, build: Build, stage: str) -> bool:
        """Get a stage's text, if the build can have it."""
        if stage in build.translation.stages and not build.has(stage):
            texts = build.translation.texts
            if stage != "sass":
                texts[stage] = await self._workers.front.call(jobs.stage_text, build.request, stage)
            elif (assembly := await self._assemble(build)).cubin:
                made = build.request, build.translation, assembly
                texts[stage] = await self._workers.back.call(jobs.disassemble, *made)
        return build.has(stage)

    async def _assemble(self, build: Build) -> Assembly:
        async with self._assembling:
            if build.assembly is None:
                try:
                    back = self._workers.back
                    build.assembly = await back.call(
                        jobs.assemble, build.request, build.translation
                    )
                except WarploomError as error:
                    build.assembly = Assembly(diagnostics=[from_error(error, build.request.file)])
            return build.assembly

    async def _relatives(self, message: Message) -> None:
        stage, row = message.get("stage", ""), message.get("row", 0)
        if shown := self._shown.get(stage):
            found = await asyncio.to_thread(shown.relatives, row, message.get("register", ""))
            await self._send({"type": "relatives", "stage": stage, "row": row, **found})

    async def _find_gpu(self) -> None:
        try:
            gpu = await self._workers.gpu.call(running.describe_gpu)
        except WarploomError as error:
            gpu = {"reason": error.message}
        await self._send({"type": "gpu", **gpu})

    async def _current(self) -> tuple[Build, Assembly]:
        if self._builds and not self._failed:
            build = self._builds[-1]
            if (assembly := await self._assemble(build)).cubin:
                return build, assembly
        raise ArgumentError("there is no compiled kernel")

    async def _edit(self) -> None:
        _, assembly = await self._current()
        text = await self._workers.back.call(sass_sources.editable, assembly.cubin)
        cubin = base64.b64encode(assembly.cubin).decode()
        await self._send({"type": "editable", "text": text, "cubin": cubin})

    async def _run(self, message: Message) -> None:
        gpu = self._workers.gpu
        try:
            build, assembly = await self._current()
            job = build.request, assembly, self._view.symbol, message.launch()
            outcome = await gpu.call(running.run, *job)
        except WarploomError as error:
            await gpu.stop()  # After a fault, the driver refuses all further work in that process.
            return await self._send(
                {"type": "not run", "message": error.message, "hint": error.hint}
            )
        return await self._send({"type": "ran", **asdict(outcome)})

    async def _save(self, message: Message) -> None:
        if self._file is None:
            raise ArgumentError("the pad was given no file to save to")
        version = self._file.save(message.get("text", ""), message.get("version", ""))
        if version is None:
            return await self._send_file(self._file)
        return await self._send(
            {"type": "saved", "text": message.get("text", ""), "version": version}
        )

    async def _watch(self, file: WatchedFile) -> None:
        """A change is sent once it has settled, as some editors empty a file before they write."""
        sent, last = None, file.stamp()
        while True:
            if (stamp := file.stamp()) == last and stamp != sent:
                sent = stamp
                await self._send_file(file)
            last = stamp
            await asyncio.sleep(WATCH_SECONDS)

    async def _send_file(self, file: WatchedFile) -> None:
        try:
            text, cubin, version = file.read()
        except WarploomError as error:
            return await self._refuse(error.message)
        contents = {"text": text, "cubin": base64.b64encode(cubin).decode(), "version": version}
        return await self._send({"type": "file", **contents})
