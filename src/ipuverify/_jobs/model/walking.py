"""Goes through a checkpoint a layer at a time, and has each part verified under each choice."""

from dataclasses import replace

from torch import Tensor

from ipuverify._errors import OutOfTime
from ipuverify._jobs.model.effect import Effect, mean_token_error
from ipuverify._jobs.model.examining import Examiner
from ipuverify._jobs.model.parts import PartKind, Signal, Unverified, Wiring, label
from ipuverify._jobs.model.progress import Progress
from ipuverify._jobs.model.recognising import recognise
from ipuverify._jobs.model.request import ModelRequest
from ipuverify._jobs.model.results import ChoiceResult, ModelResult
from ipuverify._jobs.model.streamed import StreamedModel
from ipuverify._jobs.model.watching import FIRST_CHOICE, REAL, ModelWatcher, Stretch


class Walk:
    """One pass through the model, which serves every choice."""

    def __init__(
        self, request: ModelRequest, model: StreamedModel, tokens: Tensor, examiner: Examiner
    ) -> None:
        self._request, self._model, self._examiner = request, model, examiner
        self._tokens, self._config = tokens, model.module.config.get_text_config()
        wanted = [layer for layer in range(len(model.layers)) if request.wants(layer)]
        choices = [ChoiceResult(choice) for choice in request.choices]
        self._result = ModelResult(len(model.layers), wanted, choices)
        self._work = {step: size for step, size in model.sizes().items() if request.wants(step)}
        self._progress = Progress(len(self._work), sum(self._work.values()))

    def run(self) -> ModelResult:
        result = self._result
        watcher = ModelWatcher(self._model, self._tokens, len(result.choices), self._visit)
        try:
            logits = watcher.run()
        except OutOfTime:
            result.out_of_time = True
            return result
        if self._request.wants(None):
            for path in watcher.idle():
                self._note(Unverified(None, path, "it does not run on a prompt"))
            for key in self._model.unused:
                self._note(Unverified(None, key, "the model is run without this stored weight"))
        if logits is None:
            result.has_head = False
            return result
        # A choice that the target ran for fewer layers would look better than it is.
        most = max((one.carried for one in result.choices), key=len)
        for copy, one in enumerate(result.choices, FIRST_CHOICE):
            if one.carried == most and (most - {None} if result.wanted else most):
                one.effect = Effect.of(logits[copy], logits[REAL])
        return result

    def _visit(self, stretch: Stretch) -> None:
        self._examiner.require_time()
        layer, is_step = stretch.layer, stretch.layer is not None or stretch.is_last
        if self._request.wants(layer):
            self._verify(stretch, recognise(stretch, self._config, self._tokens.numel()))
            if is_step:
                self._result.finished.add(layer)
                self._progress.finish_step(
                    "head" if layer is None else f"layer {layer}", self._work[layer]
                )
        if layer is not None and stretch.y is not None:
            for copy, one in enumerate(self._result.choices, FIRST_CHOICE):
                if one.carried:
                    one.drift[layer] = mean_token_error(stretch.y[copy], stretch.y[REAL])

    def _verify(self, stretch: Stretch, wiring: Wiring) -> None:
        # Zeros would pass on any graph.
        blank = [part for part in wiring.parts if not part.output.real.any()]
        zeros = [Unverified(stretch.layer, part.name, "its result is all zeros") for part in blank]
        for each in (*wiring.gaps, *zeros):
            self._note(each)
        for part in wiring.parts:
            if part.form.kind == PartKind.MLP:
                self._request.require_even_shards(part.form.weights["down"].shape[1])
        if blank:
            parts = [part for part in wiring.parts if part not in blank]
            wiring = replace(wiring, parts=parts, gaps=[*wiring.gaps, *zeros])
        for copy, one in enumerate(self._result.choices, FIRST_CHOICE):
            self._verify_choice(stretch, wiring, one, copy)

    def _verify_choice(
        self, stretch: Stretch, wiring: Wiring, one: ChoiceResult, copy: int
    ) -> None:
        """Also carries this choice's copy of the prompt through the parts, if they are whole."""
        carried: dict[Signal | None, Tensor] = {}
        if stretch.x is not None and wiring.parts and not wiring.gaps:
            carried[wiring.x] = stretch.x[copy]
        for part in wiring.parts:
            self._progress.show(label(stretch.layer, part.name))
            fed = {name: carried[x] for name, x in part.inputs.items() if x in carried}
            is_fed = len(fed) == len(part.inputs)
            found, y = self._examiner.examine(
                stretch.layer, part, one.choice, fed if is_fed else None
            )
            one.parts.append(found)
            if y is not None:
                carried[part.output] = y
        if stretch.y is not None and wiring.y in carried:
            stretch.y[copy] = carried[wiring.y]
            one.carried.add(stretch.layer)

    def _note(self, unverified: Unverified) -> None:
        self._result.unverified.append(unverified)
        self._examiner.record_unverified(unverified)
