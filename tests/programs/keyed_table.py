"""Which key of a `DynamicEmbedding` has which row, in Python dicts."""

import collections


class NoRoomError(Exception):
    """The batch does not fit, and nothing has changed."""


class KeyedTable:
    def __init__(self, capacity, evict, min_count, mask_zero):
        self.mask_zero, self.used, self.freed_while_held = mask_zero, 0, False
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
        keys = [key for key in keys if key or not self.mask_zero]
        counts = self.counts + collections.Counter(keys)
        new = [key for key in dict.fromkeys(keys) if key not in self.rows]
        new = [key for key in new if inserts or counts[key] >= self.min_count]

        def rank(key):
            score = (self.last_seen[key], counts[key])
            return (*(score if self.evict == "lru" else reversed(score)), self.rows[key])

        losers = sorted(self.rows.keys() - self.held - set(keys), key=rank) if self.evict else []
        freed = [] if self.freed_while_held else sorted({*range(self.used)} - {*self.rows.values()})
        rows = [*range(self.used, self.capacity), *freed, *map(self.rows.get, losers)][: len(new)]
        halvings = self.evictions // (4 * self.capacity)
        if len(rows) < len(new):
            raise NoRoomError
        for key in losers:
            if self.rows[key] in rows:
                del self.rows[key], counts[key]
                self.evictions += 1
        self.time, self.counts = self.time + 1, counts
        self.rows |= zip(new, sorted(rows), strict=True)
        self.last_seen |= dict.fromkeys(keys, self.time)
        self.used = max([self.used, *(row + 1 for row in rows)])
        if self.evict == "lfu" and self.evictions // (4 * self.capacity) > halvings:
            for key in self.rows:
                counts[key] = max(counts[key] // 2, 1)
        if self.held or not inserts:
            self.held |= {*keys, None}  # Even a batch of padding starts a hold.
        return rows

    def resize(self, capacity):
        """Returns the old row of each new one, or -1 if it has no key."""
        old, free = dict(self.rows), sorted({*range(capacity)} - {*self.rows.values()})
        beyond = sorted((key for key in old if old[key] >= capacity), key=old.get)
        self.rows |= zip(beyond, free, strict=False)
        self.capacity, self.used = capacity, max(self.rows.values(), default=-1) + 1
        return [old.get(key, -1) for key in self.keys()]

    def release(self):
        self.held, self.freed_while_held = set(), False

    def remove(self, keys=(), unseen_for=None):
        """Returns the rows that this frees."""
        if unseen_for is not None:
            keys = [key for key, seen in self.last_seen.items() if seen <= self.time - unseen_for]
        rows = [self.rows.pop(key) for key in keys if key in self.rows]
        for key in keys:
            del self.counts[key]
        self.freed_while_held |= bool(self.held and rows)
        return rows
