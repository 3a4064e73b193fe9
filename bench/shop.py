"""A small shop with a blog, and an agent's task there. As a program, it is the server."""

import asyncio
from collections.abc import Awaitable

from playwright.async_api import Page

from .web import Reply, Request, serve

PRODUCTS = 24
PARAGRAPHS = 40
STYLE = """
body { font: 16px/1.5 sans-serif; margin: 0 auto; max-width: 70em }
nav a { margin: 1em } .grid { display: grid; grid-template-columns: repeat(4, 1fr); gap: 1em }
.card { border: 1px solid #ccc; border-radius: 8px; padding: 1em }
"""
SCRIPT = """
const cart = JSON.parse(localStorage.cart ?? "[]");
function add(price) { localStorage.cart = JSON.stringify([...cart, price]); }
document.querySelector("#total")?.append(cart.reduce((sum, price) => sum + price, 0));
"""


def price(product: int) -> int:
    return 5 + product * 7 % 31


def card(product: int) -> str:
    link = f"<a href=/product/{product}>Lamp {product}</a>"
    return (
        f"<div class=card><img src=/picture/{product % 6} height=90>{link} ${price(product)}</div>"
    )


def respond(path: str) -> tuple[str, str]:
    """A type and a body."""
    kind, _, rest = path.strip("/").partition("/")
    number = int(rest or 0)
    if kind == "style":
        return "text/css", STYLE
    if kind == "script":
        return "text/javascript", SCRIPT
    if kind == "picture":
        circle = f"<circle cx='5' cy='5' r='4' fill='hsl({number * 60} 70% 50%)'/>"
        svg = f"<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 10 10'>{circle}</svg>"
        return "image/svg+xml", svg
    if kind == "product":
        body = f"{card(number)}<button onclick='add({price(number)})'>Add to cart</button>"
    elif kind == "cart":
        body = "<p>Total: <span id=total></span></p>"
    elif kind == "post":
        text = f"<p>{f'Post {number} compares lamps by their light and their cost. ' * 8}</p>"
        body = f"<article>{text * PARAGRAPHS}</article>"
    else:
        body = f"<div class=grid>{''.join(map(card, range(PRODUCTS)))}</div>"
    menu = "<nav><a href=/>Shop</a><a href=/cart>Cart</a><a href=/post/1>Blog</a></nav>"
    head = "<!doctype html><link rel=stylesheet href=/style>"
    return "text/html", f"{head}{menu}{body}<script src=/script></script>"


async def task(page: Page, site: str, agent: int, laps: int, wait: float = 0) -> None:
    """Buys that many lamps, reads as many posts, and takes a picture. It checks what it finds.
    After each step, it waits for so many seconds, as for a model."""

    async def step(work: Awaitable[object]) -> None:
        await work
        await asyncio.sleep(wait)

    wanted = [(agent + 7 * lap) % PRODUCTS for lap in range(laps)]
    for product in wanted:
        await step(page.goto(site))
        await page.click(f"a[href='/product/{product}']")
        await step(page.wait_for_load_state())
        await step(page.click("button"))
    await step(page.goto(f"{site}/cart"))
    assert await page.inner_text("#total") == str(sum(map(price, wanted)))
    for post in range(laps):
        await step(page.goto(f"{site}/post/{post}"))
        assert (await page.inner_text("article")).count(f"Post {post} ") == 8 * PARAGRAPHS
    assert (await page.screenshot()).startswith(b"\x89PNG")


def answer(request: Request) -> Reply:
    kind, text = respond(request.path)
    return Reply(kind, text, lasts=kind != "text/html")


if __name__ == "__main__":
    serve(answer)
