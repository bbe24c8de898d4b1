"""Which key of a `DynamicEmbedding` has which row, in Python dicts."""

import collections


class NoRoomError(Exception):
    """The batch does not fit, and nothing has changed."""


class KeyedTable:
    def __init__(self, capacity, evict, min_count):
        self.capacity, self.evict, self.min_count = capacity, evict, min_count
        self.rows, self.last_seen, self.counts = {}, {}, collections.Counter()
        self.held = set()  # The keys of the lookups since one whose gradient is yet to be applied.
        self.time = self.evictions = 0

    def keys(self):
        """The key of each row, or None."""
        by_row = {row: key for key, row in self.rows.items()}
        return [by_row.get(row) for row in range(self.capacity)]

    def admit(self, keys, *, inserts=False):
        """Counts a batch of keys. Returns the rows that have got a new key."""
        counts = self.counts + collections.Counter(keys)
        new = [key for key in dict.fromkeys(keys) if key not in self.rows]
        new = [key for key in new if inserts or counts[key] >= self.min_count]

        def rank(key):
            score = (self.last_seen[key], counts[key])
            return (*(score if self.evict == "lru" else reversed(score)), self.rows[key])

        losers = sorted(self.rows.keys() - self.held - set(keys), key=rank) if self.evict else []
        rows = [*range(len(self.rows), self.capacity), *map(self.rows.get, losers)][: len(new)]
        if len(rows) < len(new):
            raise NoRoomError
        for key in losers:
            if self.rows[key] in rows:
                del self.rows[key], counts[key]
                self.evictions += 1
        self.time, self.counts = self.time + 1, counts
        self.rows |= zip(new, sorted(rows), strict=True)
        self.last_seen |= dict.fromkeys(keys, self.time)
        if self.held or not inserts:
            self.held |= set(keys)
        return rows
