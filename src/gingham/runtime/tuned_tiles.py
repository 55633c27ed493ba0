"""The tuner's winners for one device, by fragment key. Each is a cache entry of its own."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from gingham.base.files import Cache, digest
from gingham.devices.driver import DeviceInfo
from gingham.passes import matrix_tiles, tiles

FORMAT_VERSION = 1
AnyTile = tiles.Tile | matrix_tiles.MatrixTile
KNOWN: dict[tuple[int, ...], AnyTile] = {x: x for x in tiles.TILES} | {
    x: x for x in matrix_tiles.TILES
}
"""By their numbers, of which one kind has six and the other five."""


class TunedTiles(Mapping[str, AnyTile]):
    def __init__(self, cache_dir: Path, info: DeviceInfo) -> None:
        self._cache = Cache(cache_dir / "tuning" / digest(info.identity))
        self._read: dict[str, AnyTile | None] = {}

    def __getitem__(self, key: str) -> AnyTile:
        if key not in self._read:
            stored = json.loads(self._cache.get(key) or "{}")
            is_readable = stored.get("version") == FORMAT_VERSION
            self._read[key] = KNOWN.get(tuple(stored["tile"])) if is_readable else None
        if (found := self._read[key]) is None:
            raise KeyError(key)
        return found

    def __setitem__(self, key: str, tile: AnyTile) -> None:
        self._read[key] = tile
        self._cache.put(key, json.dumps({"version": FORMAT_VERSION, "tile": tile}).encode())

    def __iter__(self) -> Iterator[str]:
        return (key for key, tile in self._read.items() if tile)

    def __len__(self) -> int:
        return sum(1 for _ in self)
