"""A shop, a blog, a game engine's manual and a town's report. How much a page draws, and how long
the report is, go with the scale; at 1 they give the agents the paper's shapes."""

import random
from functools import cache

from ..web import Reply

LAMPS, POSTS = 24, 6
TOPICS = ["harbour", "orchard", "railway", "library"]
WORDS_IN_A_SECTION = 500_000
STYLE = "body { font: 16px/1.5 sans-serif; margin: 2em } canvas { width: 240px; margin: 4px }"
#: Each figure is a canvas of 2 MiB.
FIGURES = """
function figures(count, strokes) {
  for (let number = 0; number < Math.ceil(count * SCALE); number++) {
    const canvas = Object.assign(document.createElement("canvas"), { width: 1024, height: 512 });
    const pen = canvas.getContext("2d");
    pen.fillStyle = `hsl(${number * 47} 40% 90%)`;
    pen.fillRect(0, 0, 1024, 512);
    for (let stroke = 0; stroke < strokes; stroke++) {
      pen.strokeStyle = `hsl(${stroke * 7} 60% 40% / 0.5)`;
      pen.beginPath();
      for (let x = 0; x <= 1024; x += 32) pen.lineTo(x, 256 + 240 * Math.sin(x * number + stroke));
      pen.stroke();
    }
    pen.getImageData(0, 0, 1, 1);
    document.body.append(canvas);
  }
}
"""


def price(lamp: int) -> int:
    return 5 + lamp * 7 % 31


def page(body: str, figures: int = 0, strokes: int = 0, up: str = "") -> Reply:
    scripts = f"<script src={up}figures.js></script><script>figures({figures}, {strokes})</script>"
    return Reply("text/html", f"<!doctype html><style>{STYLE}</style><body>{body}{scripts}")


@cache
def report(scale: float) -> str:
    pick, common = random.Random(1).choices, [f"w{number:x}" for number in range(20_000)]
    count = max(int(WORDS_IN_A_SECTION * scale), 2000)
    return "\n\n".join(" ".join(pick([topic] * 400 + common, k=count)) for topic in TOPICS)


def respond(path: str, scale: float) -> Reply:
    match path.split("/"):
        case ["figures.js"]:
            return Reply("text/javascript", FIGURES.replace("SCALE", str(scale)), lasts=True)
        case ["report"]:
            return Reply("text/plain", report(scale))
        case ["shop"]:
            links = (f"<li><a href=lamp/{n}>Lamp {n}</a> ${price(n)}" for n in range(LAMPS))
            return page("".join(links), 26, 100)
        case ["lamp", number]:
            cost, lumens = price(int(number)), 800 + int(number) * 370 % 1040
            add = f"localStorage.total = {cost}; this.textContent = 'In your cart'"
            text = f"<h1>Lamp {number} gives {lumens} lumens for ${cost}</h1>"
            return page(f'{text}<button onclick="{add}">Add</button>', 26, 100, "../")
        case ["cart"]:
            return page("Total: $<script>document.write(localStorage.total)</script>")
        case ["blog"]:
            return page("".join(f"<li><a href=post/{n + 1}>Post {n + 1}</a>" for n in range(POSTS)))
        case ["post", number]:
            text = f"<p>{'The colony was watched from the tower at dusk. ' * 12}</p>" * 30
            title = f"<h1>Post {number} counts {37 * int(number)} swifts</h1>"
            return page(title + text, 41, 2000, "../")
        case ["manual", "levels"]:
            return page("<p>figures(count, strokes) draws the levels.", 85, 20, "../")
        case ["manual", "input"]:
            return page("<p>Listen for keydown to move the player.", 85, 20, "../")
    return Reply("text/plain", "no such page", 404)
