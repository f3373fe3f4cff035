import argparse
import sys
from pathlib import Path

from website.build import build

parser = argparse.ArgumentParser(prog="python -m website", description="Build and check the website.")
parser.add_argument("folder", nargs="?", type=Path, default=Path("site"), help="default: %(default)s")
folder = parser.parse_args().folder
problems = build(Path(__file__).parents[1], folder)
print("\n".join(problems) or f"Built the site: open {folder / 'index.html'}")
sys.exit(bool(problems))
