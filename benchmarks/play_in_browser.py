"""Uses each control of `mvot play` in Chromium, and times a key press to its imagined frame.

  pip install ".[play]" playwright
  python benchmarks/play_in_browser.py /usr/bin/chromium runs/pictures

It saves a screenshot after each stage. The browser can resolve no host but this machine.
"""

import io
import socket
import statistics
import subprocess
import sys
from pathlib import Path

from PIL import Image
from playwright.sync_api import Page, expect, sync_playwright

import mvot_jax

_PRESSES = 21
# Resolves with the milliseconds from the next key press until another imagined frame has loaded.
_TIMER = """() => { window.timed = new Promise((resolve) => {
  const source = () => document.querySelector("#imagined img");
  const before = source().src;
  document.addEventListener("keydown", () => {
    const start = performance.now();
    const poll = () => source() && source().src !== before && source().complete
      ? resolve(performance.now() - start) : setTimeout(poll, 2);
    poll();
  }, {once: true, capture: true});
}); }"""


def upload(page: Page, data: bytes) -> None:
  file = {"name": "lake.png", "mimeType": "image/png", "buffer": data}
  page.locator("input[type=file]").first.set_input_files(file)


def click_cell(page: Page, frame: str, row: int, column: int, size: int) -> None:
  image = page.locator(f"#{frame} img")
  side = image.bounding_box()["height"] / size
  left = (image.bounding_box()["width"] - side * size) / 2
  image.click(position={"x": left + (column + 0.5) * side, "y": (row + 0.5) * side})
  page.wait_for_timeout(1000)


def use(page: Page, out: Path) -> None:
  def shows(control: str, words: str) -> None:
    value = f"document.querySelector('#{control} textarea, #{control} input').value"
    page.wait_for_function(f"words => {value}.includes(words)", arg=words)

  page.wait_for_selector("#imagined img")
  upload(page, b"no picture")
  shows("message", "not a picture")
  upload(page, bytes(21 * 2**20))
  expect(page.get_by_text("exceed the maximum")).to_be_visible()
  page.locator(".toast-close").first.click()
  lakes = mvot_jax.draw_problems("frozenlake", 200, split="test", sizes=[6])
  lake = next(x for x in lakes if x.answer == "A" and x.layout["lake"][:2] == "SF")
  Image.fromarray(lake.frames[0]).save(picture := io.BytesIO(), "PNG")
  upload(page, picture.getvalue())
  shows("message", "was read")

  times = []
  for key in (["ArrowRight", "ArrowLeft"] * _PRESSES)[:_PRESSES]:
    page.evaluate(_TIMER)
    page.keyboard.press(key)
    times.append(page.evaluate("window.timed"))
    page.wait_for_timeout(300)
  first, *later = times
  print(
    f"From a key to its frame: {statistics.median(later):.0f} ms (median of {len(later)}), "
    f"{max(later):.0f} ms at most, and {first:.0f} ms for the first."
  )

  page.get_by_label("Moves to think about").fill(", ".join(lake.actions))
  page.get_by_role("button", name="Think").click()
  shows("message", "The answer is A")
  page.locator("#position input[type=range]").fill("1")
  shows("words", f"Go {lake.actions[0]}")
  page.locator("#brushes button.thumbnail-item").nth(1).click()
  click_cell(page, "imagined", 5, 5, 6)
  shows("message", "changed")
  page.get_by_role("button", name="Go on from here").click()
  shows("message", "The answer is")
  page.screenshot(path=out / "edited.png", full_page=True)

  click_cell(page, "puzzle", 0, 1, 6)
  shows("words", "given picture")
  page.get_by_role("button", name="Search").click()
  shows("message", "found a plan")
  page.wait_for_selector("#tree img")
  page.wait_for_timeout(1000)
  page.screenshot(path=out / "search.png", full_page=True)
  page.locator("#tree img").click(position={"x": 5, "y": 100})
  shows("words", "given picture")

  page.get_by_label("Model").click()
  page.get_by_role("option", name="maze-planner").click()
  expect(page.get_by_label("Moves to think about")).to_be_hidden(timeout=120_000)
  page.get_by_role("button", name="Think").click()
  shows("message", "The model says")
  page.wait_for_timeout(1000)
  page.screenshot(path=out / "planner.png", full_page=True)


def main(chromium: str, out: Path) -> None:
  out.mkdir(parents=True, exist_ok=True)
  with socket.create_server(("127.0.0.1", 0)) as free:
    port = free.getsockname()[1]
  command = [Path(sys.executable).with_name("mvot"), "play", f"--port={port}"]
  with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
    try:
      address, asked = server.stdout.readline().split()[-1], []
      with sync_playwright() as playwright:
        rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=chromium, args=[rules])
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.set_default_timeout(45_000)
        page.on("request", lambda request: asked.append(request.url))
        page.goto(address)
        try:
          use(page, out)
        finally:
          page.screenshot(path=out / "last.png", full_page=True)
      outside = [url for url in asked if not url.startswith((address, "data:", "blob:"))]
      assert not outside, f"the page asked for {outside}"
    finally:
      server.terminate()


if __name__ == "__main__":
  main(sys.argv[1], Path(sys.argv[2]))
