"""Take the manual's picture of the report from a finished run."""

import shutil
from pathlib import Path
from typing import Annotated, Any

import typer
from playwright.sync_api import sync_playwright

from tunemill.paths import PROJECT, Layout


def main(
    results: Annotated[Path, typer.Argument()] = Path("results/bench"),
    picture: Path = PROJECT / "docs" / "report.png",
    width: int = 1120,
) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )
        page = browser.new_page(offline=True, viewport={"width": width, "height": 800})
        page.goto((Layout(results).report / "index.html").absolute().as_uri())
        bottom = page.evaluate("document.getElementById('verdicts').getBoundingClientRect().bottom")
        area: Any = {"x": 0, "y": 0, "width": width, "height": bottom}
        page.screenshot(path=picture, full_page=True, clip=area)


if __name__ == "__main__":
    typer.run(main)
