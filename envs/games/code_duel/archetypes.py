"""Each archetype's easy, medium and hard problem: what to return, and the body of a solution.

A variant fills in the number `$k` and the letters `$a` and `$b`. The argument is `xs`, a list of
integers, or `s`, a string.
"""

TOTALS = (
    ("the sum of the numbers in xs, plus $k", "return sum(xs) + $k"),
    (
        "the largest sum of $k consecutive numbers in xs, or 0 if it has fewer",
        "return max((sum(xs[i : i + $k]) for i in range(len(xs) - $k + 1)), default=0)",
    ),
    (
        "the largest sum of a slice of xs, which may be empty, less $k for each number in it",
        """
        best = here = 0
        for x in xs:
            here = max(0, here + x - $k)
            best = max(best, here)
        return best
        """,
    ),
)
COUNTING = (
    ("how many numbers in xs are greater than $k", "return sum(x > $k for x in xs)"),
    (
        "how many pairs of positions i < j have xs[i] + xs[j] == $k",
        """
        seen, pairs = {}, 0
        for x in xs:
            pairs += seen.get($k - x, 0)
            seen[x] = seen.get(x, 0) + 1
        return pairs
        """,
    ),
    (
        "how many non-empty slices xs[i:j] have a sum that is divisible by $k",
        """
        seen, total, slices = {0: 1}, 0, 0
        for x in xs:
            total = (total + x) % $k
            slices += seen.get(total, 0)
            seen[total] = seen.get(total, 0) + 1
        return slices
        """,
    ),
)
ORDERING = (
    ("a list of the $k smallest numbers in xs, in ascending order", "return sorted(xs)[:$k]"),
    (
        "the smallest number in xs that has exactly $k distinct smaller ones, or None",
        """
        distinct = sorted(set(xs))
        return distinct[$k] if len(distinct) > $k else None
        """,
    ),
    (
        "the length of the longest subsequence of xs that rises by at least $k at each step",
        """
        from bisect import bisect_right
        ends = []
        for x in xs:
            place = bisect_right(ends, x - $k)
            if place == len(ends):
                ends.append(x)
            ends[place] = min(ends[place], x)
        return len(ends)
        """,
    ),
)
PICKING = (
    ("a list of the numbers in xs that are less than $k", "return [x for x in xs if x < $k]"),
    (
        "the largest xs[j] - xs[i] - $k with i < j, or 0 if none is positive",
        """
        best, low = 0, float('inf')
        for x in xs:
            best, low = max(best, x - low - $k), min(low, x)
        return best
        """,
    ),
    (
        "the largest sum of numbers from xs whose positions are at least $k apart, or 0 for none",
        """
        best = [0] * $k
        for x in xs:
            best.append(max(best[-1], best[-$k] + x))
        return best[-1]
        """,
    ),
)
LETTERS = (
    ("how many times the letter '$a' occurs in s", "return s.count('$a')"),
    (
        "the length of the longest run of the letter '$a' in s",
        """
        best = run = 0
        for letter in s:
            run = run + 1 if letter == '$a' else 0
            best = max(best, run)
        return best
        """,
    ),
    (
        "how many slices s[i:j] have the letter '$a' exactly $k times",
        """
        seen, count, slices = {0: 1}, 0, 0
        for letter in s:
            count += letter == '$a'
            slices += seen.get(count - $k, 0)
            seen[count] = seen.get(count, 0) + 1
        return slices
        """,
    ),
)
REWRITING = (
    ("s with every '$a' replaced by '$b'", "return s.replace('$a', '$b')"),
    (
        "s with each run of the letter '$a' shortened to one '$a'",
        "return ''.join(c for before, c in zip(' ' + s, s) if not before == c == '$a')",
    ),
    (
        "what is left of s after deleting '$a$b' from it again and again, until it has none",
        """
        kept = []
        for letter in s:
            if letter == '$b' and kept[-1:] == ['$a']:
                kept.pop()
            else:
                kept.append(letter)
        return ''.join(kept)
        """,
    ),
)

# By name: the argument's name, and the templates of the three problems.
ARCHETYPES = {
    "totals": ("xs", TOTALS),
    "counting": ("xs", COUNTING),
    "ordering": ("xs", ORDERING),
    "picking": ("xs", PICKING),
    "letters": ("s", LETTERS),
    "rewriting": ("s", REWRITING),
}
