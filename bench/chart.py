"""Draws docs/catch-up.svg from the first table of docs/performance.md."""

from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
LEFT, WIDTH, LINE = 210, 400, 20


def sums() -> dict[str, list[tuple[str, float]]]:
    """For each engine, its contenders and their seconds."""
    table = (DOCS / "performance.md").read_text().split("| seconds |")[1].split("\n\n")[0]
    engines: dict[str, list[tuple[str, float]]] = {}
    for line in table.splitlines()[2:]:
        _, name, *_, total, _, _ = (cell.strip() for cell in line.split("|"))
        if name.startswith("**"):
            engine, name = name.replace("*", "").split(", ")
        engines.setdefault(engine, []).append((name, float(total)))
    return engines


def main() -> None:
    shapes = ['<text x="10" y="22">Seconds to catch up; shorter is better. Each engine has its own scale.</text>']
    y = 2 * LINE
    for engine, bars in sums().items():
        shapes.append(f'<text x="10" y="{y + 12}" font-weight="bold">{engine}</text>')
        for name, seconds in bars:
            y += LINE
            length = round(WIDTH * seconds / max(seconds for _, seconds in bars))
            colour = "#1769aa" if name == "hubcap" else "#b0b7bd"
            shapes.append(
                f'<text x="{LEFT - 8}" y="{y + 12}" text-anchor="end">{name}</text>'
                f'<rect x="{LEFT}" y="{y}" width="{length}" height="15" fill="{colour}"/>'
                f'<text x="{LEFT + length + 6}" y="{y + 12}">{seconds:.2f}</text>'
            )
        y += LINE + 6
    size = f'width="{LEFT + WIDTH + 60}" height="{y}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    (DOCS / "catch-up.svg").write_text("\n".join([start, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"]))


if __name__ == "__main__":
    main()
