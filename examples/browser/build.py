"""Train a recommender and a click model on a generated shop, and bundle both for `index.html`.

python examples/browser/build.py shop
python -m http.server --bind 127.0.0.1 --directory shop
"""

import shutil
import sys
from pathlib import Path

import numpy as np

import leanrec
from leanrec.dataset.events.synthetic import shop_log

folder = Path(sys.argv[1])
events = shop_log(users=3000, visits=12)
shape = {"dim": 16, "epochs": 6, "quiet": True}
recommender = leanrec.train(
    events, user="user", item="item", time="step", no_users=True, budget="24KB", **shape
)

# After each item, the shop showed the one that was taken next, and three that were passed over.
items = np.array(events["item"])
later = np.flatnonzero(np.array(events["step"]) > 0)
shown = np.concatenate([items[later], np.random.default_rng(0).choice(items, 3 * len(later))])
impressions = {
    "click": np.arange(len(shown)) < len(later),
    "item": shown,
    "last": np.tile(items[later - 1], 4),
}
clicks = leanrec.train(impressions, label="click", model="fm", l2=1e-5, budget="24KB", **shape)

for name, model in (("recommender", recommender), ("clicks", clicks)):
    model.export(bundle=folder / name)
    model.save(folder / f"{name}.leanrec")
shutil.copy(Path(__file__).with_name("index.html"), folder)
