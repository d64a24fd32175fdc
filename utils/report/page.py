"""`report.html`: one page that holds all it needs, made from the files that a command has left in its folder."""

from collections.abc import Sequence
from pathlib import Path

from boxwright.utils.framing import Framing
from boxwright.utils.report import page_markup as markup
from boxwright.utils.report import page_sections as sections
from boxwright.utils.report.page_advice import advise
from boxwright.utils.report.page_files import Kind, Outputs, Subject
from boxwright.utils.report.page_markup import Markup, element
from boxwright.utils.system import console, files

PAGE = "report.html"


def write_page(
    folder: Path,
    kind: Kind = Kind.VALIDATION,
    *,
    weights: str | Path = "",
    data: str | Path = "",
    split: str = "val",
    framing: Framing | None = None,
    flags: Sequence[str] = (),
    data_flags: Sequence[str] = (),
) -> None:
    """Call it when the other files are written. If it fails, it warns, and the command goes on to its end.

    `flags` are the further words that the page's commands need to work as this one did, such as ("--imgsz", "960").
    `data_flags` are those that only val.py takes.
    """
    try:
        subject = Subject(str(weights), str(data), split, str(framing or ""), flags, data_flags)
        page = _page(Outputs(folder, kind), subject)
        with files.atomic(folder / PAGE, sync=False) as file:
            file.write(page.encode(errors="backslashreplace"))  # a file's name may not be UTF-8, and the page must be
    except Exception as error:
        console.warn(f"{PAGE} could not be made, and the other files are whole. {type(error).__name__}: {error}")
    else:
        console.say(f"Open {folder / PAGE} to see it all on one page.")


def _page(outputs: Outputs, subject: Subject) -> Markup:
    parts = {
        "Result": sections.result(outputs, subject.split),
        "Comparison": sections.comparison(outputs),
        "What to do next": sections.next_steps(advise(outputs, subject)),
        "Suspect labels": sections.suspects(outputs),
        "Leaks": sections.leaks(outputs),
        "Problems": sections.problems(outputs),
        "Worst images": sections.worst_images(outputs),
        "Classes": sections.classes(outputs),
        "Thresholds": sections.thresholds(outputs),
        "Curves": sections.curves(outputs),
        "Dataset": sections.dataset(outputs),
    }
    links, body = [], []
    for heading, part in parts.items():
        if content := markup.join(part):
            anchor = heading.lower().replace(" ", "-")
            links.append(element("a", heading, href=f"#{anchor}"))
            body.append(element("section", element("h2", heading), content, id=anchor))

    title = f"{outputs.kind.value}: {outputs.folder.absolute().name}"
    top = [element("h1", title), markup.definitions(_facts(outputs, subject), "facts"), element("nav", *links)]
    return markup.document(title, [*top, *body, markup.note(f"Made by Boxwright {files.version()}.")])


def _facts(outputs: Outputs, subject: Subject) -> dict[str, str]:
    facts = {
        "Data": subject.data,
        "Weights": subject.weights,
        "Input": subject.framing,
        "Flags": " ".join([*subject.flags, *subject.data_flags]),
    }
    if outputs.results:
        options, epochs = outputs.options, len(outputs.results)
        length = f"{console.count(epochs, 'epoch')} in {console.duration(outputs.results[-1]['time'] or 0)}"
        if epochs < options["epochs"]:
            length += f", ended by --patience {options['patience']}"
        if best := outputs.best_epoch:
            length += f". The best was epoch {best.epoch}."
        facts["Start"] = ", ".join(filter(None, map(options.get, ("weights", "cfg", "backbone"))))
        facts["Training"] = length
    return facts
