"""Judges a run from the IDs that were confirmed and the ledger of handler calls.

On an ordered source an ID ends in `#n`, where n counts that key's messages from 0.
"""

from collections import Counter


def faults(confirmed, entries, *, killed=frozenset(), dead=(), ordered=False, forgotten=lambda entry: False):
    """Everything that is wrong with one source's run, with dedup on.

    `killed` names workers. `forgotten` tells the handler calls whose marks the store may have lost.
    """
    done = [entry for entry in entries if entry.event == "done"]
    interrupted = _last_calls(entries, killed)
    counts = Counter(entry.id for entry in done if entry not in interrupted and not forgotten(entry))
    failed = {entry.id for entry in entries if entry.event == "failed"}
    lost = set(confirmed) - {entry.id for entry in done} - set(dead)
    return [
        *(f"lost: {id}" for id in sorted(lost)),
        *(f"handled twice: {id}" for id, count in counts.items() if count > 1),
        *(f"dead-lettered without failing: {id}" for id in sorted(set(dead) - failed)),
        *(order_faults(entries, killed) if ordered else ()),
    ]


def _last_calls(entries, killed):
    """What each thread of a killed worker was doing as it died. Its handler may have been just returning."""
    return set({(entry.worker, entry.thread): entry for entry in entries if entry.worker in killed}.values())


def order_faults(entries, killed=frozenset()):
    interrupted = _last_calls(entries, killed)
    died_at = {entry.worker: index for index, entry in enumerate(entries) if entry.worker in killed}
    found, running, allowed = [], {}, {}
    for index, entry in enumerate(entries):
        key, number = entry.order_key, int(entry.id.rpartition("#")[2])
        if entry.event == "start":
            if key in running and died_at.get(running[key].worker, index) >= index:
                found.append(f"in two places at once: {running[key].id} and {entry.id}")
            if number not in allowed.get(key, {0}):
                found.append(f"out of order: {entry.id}")
            running[key] = entry
        else:
            running.pop(key, None)
            if entry.event == "done":
                allowed[key] = {number, number + 1} if entry in interrupted else {number + 1}
    return found


def longest_calm(start, end, upsets):
    """The longest part of that time which none of the upsets, each a start and an end, breaks into."""
    longest = 0.0
    for began, ended in sorted(map(tuple, upsets)):
        if began < end and ended >= start:
            longest, start = max(longest, began - start), ended
    return max(longest, end - start)
