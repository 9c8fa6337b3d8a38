"""Every command and its flags. Nothing here imports TensorFlow, so help is immediate."""

import dataclasses
import shutil
import textwrap
from collections.abc import Sequence

from absl import flags

from tf_robust.recipes import keywords
from tf_robust.recipes.keywords import KEYWORDS

_INDENT = 22


@dataclasses.dataclass(frozen=True)
class Command:
    """A command calls `run` of the module `tf_robust.cli.commands.NAME` with its flags.

    Attributes:
        accepted: Its flags, which may include the `required` ones.
        files: Whether it takes paths after its flags.
        repeated: Flags that may be repeated in this command, unlike in others.
    """

    summary: str
    required: Sequence[str] = ()
    accepted: Sequence[str] = ()
    files: bool = False
    notes: str = ""
    repeated: Sequence[str] = ()

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.required, *self.accepted]))

    def flags(self) -> flags.FlagValues:
        values = flags.FlagValues()
        for name in self.names:
            keyword = KEYWORDS[name]
            repeats = keyword.repeats or name in self.repeated
            define = flags.DEFINE_multi_string if repeats else flags.DEFINE_string
            define = flags.DEFINE_bool if keyword.kind == "switch" else define
            define(name, None, keyword.help, flag_values=values)
        return values

    def help(self, name: str) -> str:
        width = min(shutil.get_terminal_size().columns, 100)
        usage = [f"tf-robust {name}", *(f"--{flag}=..." for flag in self.required)]
        usage += ["[flags]"] * bool(self.accepted) + ["FILE_OR_FOLDER..."] * self.files
        lines = [" ".join(usage), "", textwrap.fill(f"{self.summary} {self.notes}", width), ""]
        for flag in self.names:
            keyword = KEYWORDS[flag]
            head = f"  --{'[no]' * (flag in ('xla', 'fast_path', 'attack'))}{flag}".ljust(_INDENT)
            text = keyword.help + " It may be repeated." * keyword.repeats
            lines.append(
                textwrap.fill(text, width, initial_indent=head, subsequent_indent=" " * _INDENT)
            )
        return "\n".join(lines).rstrip()


_MODEL = ("pixels", "classes", "gin_param", "device", "xla", "fast_path", "eval_batch_size")

COMMANDS = {
    "train": Command(
        "Train a robust classifier, evaluate it and export it.",
        ["workdir"],
        keywords.TRAIN,
        notes="Flags win over gin files. Several --data are pooled.",
    ),
    "evaluate": Command(
        "Attack a model, and write results.json and report.html.",
        ["model", "workdir"],
        [
            *("data", "columns", "norm", "epsilon", "suite", "limit", "shift", "corruptions"),
            *("corruption_data", "source", "instance_source", "distances", "save_adversarial"),
            *("patch", "rotation", "translation", "require", "seed", *_MODEL),
        ],
        notes="A run folder supplies its own test images and threat. --norm and --epsilon repeat: "
        "in pairs, or one norm with several radii. --patch, --rotation and --translation are "
        "evaluated alone, unless a --norm or --epsilon is given too. Repeat --model to compare "
        "the last with the others. The exit status is 3 if a figure fails a --require.",
        repeated=["model"],
    ),
    "certify": Command(
        "Prove an ℓ2 radius for each image by randomised smoothing.",
        ["model", "workdir"],
        [
            *("data", "columns", "sigma", "radius", "draws", "alpha", "attack", "limit"),
            *("require", "seed", *_MODEL),
        ],
        notes="The guarantee is for the smoothed classifier, which `export --sigma` serves. A run "
        "folder supplies its own test images, and one of the `certified` recipe its --sigma.",
    ),
    "generate": Command(
        "Train a generator on your images, and sample it for `train --proxy`.",
        ["workdir"],
        keywords.GENERATE,
        notes="Give it the --data and --test_data that `train` will get. With --model, an earlier "
        "run's generator is sampled. With --proxy, outside images are labelled and filtered.",
    ),
    "rank": Command(
        "Say which proxy is closest to your images, before training on it.",
        ["data", "proxy", "workdir"],
        keywords.RANK,
        notes="With --model, that classifier's average robustness is measured on each.",
    ),
    "sweep": Command(
        "Train a grid of settings and seeds, and tabulate the results.",
        ["workdir"],
        keywords.SWEEP,
        notes="The flags of `train` go to every trial.",
    ),
    "export": Command(
        "Write a SavedModel for TensorFlow Serving, or a LiteRT or ONNX file.",
        ["model", "output"],
        ["format", "quantize", "sigma", "draws", "data", "columns", *_MODEL],
        notes="With --data, the model's pixels and class order are measured on those images. "
        "With --sigma, the smoothed classifier is served, as it is for a `certified` run.",
    ),
    "predict": Command(
        "Classify image files, and print a line of CSV for each.", ["model"], _MODEL, files=True
    ),
    "check": Command(
        "Count a dataset's classes and sizes, and find unreadable files and duplicates.",
        ["data"],
        ["test_data", "columns"],
    ),
    "list": Command("Show the bundled gin files."),
}
