"""Extract labels from paths, by an explicit pattern or from directory and file names."""

import re
from collections.abc import Iterator
from contextlib import suppress

import pandas as pd

from glyphscope.errors import InputError
from glyphscope.io.label_tables import summarise_classes
from glyphscope.io.names import parse_split_name

_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "{number}": "[0-9]+"}
_FIELD_PATTERN = re.compile(r"\{(label|group)(?::([1-9][0-9]?))?\}")
_PLACEHOLDER_PATTERN = re.compile(r"(\*\*/?|\*|\{\w*(?::[0-9]+)?\})")

_SEPARATORS = "_- ."
_MAX_SUGGESTIONS = 3
_MAX_DATE_CHECK_ROWS = 1000  # file names sampled to detect dates
_MIN_SINGLE_CHARACTER_FRACTION = 0.9  # of a field's values; heuristic
# Names that identify an image's provenance, such as a writer or a page, rather than its class.
_PROVENANCE_PATTERN = (
    r"(?i)(w|writer|user|person|subject|author|font|page|pg|scan|sheet|form|doc|batch|session|cam"
    r"|camera|shard|fold|hsf)[ _-]?[0-9]+"
)
_DATE_PATTERN = (
    r"(?<![0-9])(?:19|20)[0-9]{2}([-_.]?)[01][0-9]\1[0-3][0-9](?:[-_T ]?[0-9]{6})?|[0-9]{10,}"
)


def _translate_token(token: str, index: int) -> str:
    """Return the regular expression for `token`; tokens at an even `index` are literal text."""
    if index % 2 == 0:
        return re.escape(token)
    if field := _FIELD_PATTERN.fullmatch(token):
        return f"(?P<_{index}>[^/]{f'{{{field[2]}}}' if field[2] else '+?'})"
    return f"(?P<_{index}>{_WILDCARDS.get(token, _WILDCARDS['*'])})"


def _check_field_boundaries(tokens: list[str], captures: pd.DataFrame, ids: pd.Series) -> None:
    """Raise InputError if two adjacent placeholders have an ambiguous boundary in any id."""
    for index in range(1, len(tokens) - 2, 2):
        pair = tokens[index], tokens[index + 2]
        fields = [field for token in pair if (field := _FIELD_PATTERN.fullmatch(token))]
        if tokens[index + 1] or not fields or any(field[2] for field in fields):
            continue
        boundary = captures[f"_{index}"].str[-1:] + captures[f"_{index + 2}"].str[:1]
        is_ambiguous = boundary.str.fullmatch(
            "[0-9]{2}" if "{number}" in pair else r"[^\W\d_]{2}", na=False
        )
        if is_ambiguous.any():
            name = fields[0][1]
            raise InputError(
                f"in {ids[is_ambiguous].iloc[0]}, `{''.join(pair)}` does not say where the "
                f"{name} ends; write {{number}} for a counter after letters, or {{{name}:1}} for "
                "one character"
            )


def extract_pattern_fields(ids: pd.Series, pattern: str) -> pd.DataFrame:
    """Return the `label` and `group` columns that `pattern` extracts from the end of each id.

    The values of a repeated field are joined with `/`.
    """
    tokens = _PLACEHOLDER_PATTERN.split(pattern.replace("\\", "/"))
    fields = {
        index: field[1]
        for index, token in enumerate(tokens)
        if (field := _FIELD_PATTERN.fullmatch(token))
    }
    if not fields:
        raise InputError(f"the pattern `{pattern}` has neither {{label}} nor {{group}}")
    expression = "".join(_translate_token(token, index) for index, token in enumerate(tokens))
    # A directory-only pattern, such as `{group}/{label}`, is followed by the file name.
    tail_patterns = ["/[^/]+"] if pattern.endswith("}") and "/" in pattern else []
    for tail_pattern in [*tail_patterns, "[^/]+" if pattern.endswith("/") else r"(?:\.\w+)?"]:
        captures = ids.astype(object).str.extract(rf"(?:^|/){expression}{tail_pattern}$")
        if 2 * captures.iloc[:, 0].count() >= len(ids):
            break
    else:
        example_id = ids[captures.iloc[:, 0].isna()].iloc[0]
        raise InputError(f"the pattern `{pattern}` does not match most paths, such as {example_id}")
    _check_field_boundaries(tokens, captures, ids)
    columns: dict[str, pd.Series] = {}
    for index, name in fields.items():
        values = captures[f"_{index}"]
        columns[name] = columns[name] + "/" + values if name in columns else values
    return pd.DataFrame(columns).fillna("").astype(str)


def _is_majority_match(values: pd.Series, expression: str) -> bool:
    """Return True if `expression` matches over half of the distinct `values`."""
    distinct = values.dropna().unique()
    return 2 * sum(bool(re.fullmatch(expression, value)) for value in distinct) > len(distinct)


def _get_varying_levels(ids: pd.Series) -> pd.DataFrame:
    """Return one column per directory level that varies among `ids`, ignoring split names."""
    directories = ids.str.replace(r"/?[^/]*$", "", regex=True)
    distinct_directories = directories.unique()
    components = [
        [
            component
            for component in directory.split("/")
            if component and not parse_split_name(component)
        ]
        for directory in distinct_directories
    ]
    levels = pd.DataFrame(components, index=distinct_directories, dtype=object)
    varying = levels[[level for level in levels if levels[level].nunique() > 1]]
    return varying.loc[directories].set_axis(ids.index)


def infer_directory_labels(ids: pd.Series) -> pd.Series | None:
    """Return the names at the one directory level that varies, or None if they are not classes."""
    levels = _get_varying_levels(ids)
    if levels.shape[1] == 0 or (levels.shape[1] > 1 and levels.iloc[:, 1].count() > len(ids) / 2):
        return None
    names = levels.iloc[:, 0]
    return (
        None
        if _is_majority_match(names, f"{_PROVENANCE_PATTERN}|{_DATE_PATTERN}")
        else names.fillna("").astype(str)
    )


def _get_stems(ids: pd.Series) -> pd.Series:
    return ids.str.replace(r"^.*/|\.\w+$", "", regex=True)


def _is_categorical(field: pd.Series) -> bool:
    """Return True if most images have `field`, and its values vary and occur twice on average."""
    return bool(1 < field.nunique() <= len(field) / 2 < field.count())


def _find_separator(stems: pd.Series) -> str | None:
    return next(
        (
            separator
            for separator in _SEPARATORS
            if stems.str.contains(separator, regex=False).mean() > 0.5
        ),
        None,
    )


def infer_file_name_labels(ids: pd.Series) -> tuple[pd.Series, str] | None:
    """Return the only file-name field that can be the class and a note naming it, or None."""
    stems = _get_stems(ids)
    if _get_varying_levels(ids).shape[1] or (separator := _find_separator(stems)) is None:
        return None
    # A first character is never a separator, as the class may be `_` itself.
    fields = stems.str[1:].str.split(separator, expand=True, regex=False)
    fields[0] = stems.str[:1] + fields[0]
    candidates = [
        field
        for field in fields
        if _is_categorical(fields[field])
        and not all(map(parse_split_name, fields[field].dropna().unique()))
    ]
    if not candidates:
        return None
    label_field, *other_fields = candidates
    extended_prefixes = (
        fields.head(_MAX_DATE_CHECK_ROWS)
        .iloc[:, : label_field + 3]
        .fillna("")
        .agg(separator.join, axis=1)
    )
    prefixes = (
        fields.head(_MAX_DATE_CHECK_ROWS)
        .iloc[:, : label_field + 1]
        .fillna("")
        .agg(separator.join, axis=1)
    )
    dates = (re.search(_DATE_PATTERN, text) for text in extended_prefixes)
    is_dated = any(
        date and date.start() < len(text) for date, text in zip(dates, prefixes, strict=True)
    )
    if is_dated or _is_majority_match(
        fields[label_field], rf"{_PROVENANCE_PATTERN}|.+[- ][0-9]+([- ].*)?"
    ):
        return None
    is_single_character = (
        fields[label_field].dropna().str.len() == 1
    ).mean() > _MIN_SINGLE_CHARACTER_FRACTION
    for other_field in other_fields:
        is_counter = fields[other_field].dropna().str.isdigit().all()
        if not is_counter or not (
            is_single_character or fields[other_field].nunique() > fields[label_field].nunique()
        ):
            return None
    labels = fields[label_field].where(fields[1].notna()).fillna("")
    return (
        labels,
        f"The labels are part {label_field + 1} of the files' names, split at `{separator}`.",
    )


def _generate_directory_patterns(ids: pd.Series) -> Iterator[str]:
    depth = int(ids.str.count("/").mode().iloc[0])
    components = ids[ids.str.count("/") == depth].str.split("/", expand=True).iloc[:, :-1]
    varying = [
        level
        for level in components
        if components[level].nunique() > 1
        and not all(map(parse_split_name, components[level].unique()))
    ]
    for label_levels in [*([level] for level in varying), *([varying] if len(varying) > 1 else [])]:
        yield "/".join(
            "{label}" if index in label_levels else "*"
            for index in range(label_levels[0], depth + 1)
        )


def _generate_file_name_patterns(ids: pd.Series) -> Iterator[str]:
    stems = _get_stems(ids)
    example = stems.iloc[len(stems) // 2]
    date = re.search(_DATE_PATTERN, example)
    for separators in filter(None, [_SEPARATORS, _find_separator(stems)]):
        tokens = list(re.finditer(rf"(.[^{re.escape(separators)}]*)(.?)", example))
        for token in tokens if len(tokens) > 1 else ():
            if not (date and date.start() < token.end(1) and token.start() < date.end()):
                segments = [
                    ("{label}" if other_token is token else "*") + other_token[2]
                    for other_token in tokens
                ]
                yield segments[0] + "*" if token is tokens[0] else "".join(segments) + ".*"
    if re.fullmatch(r"\D+[0-9]+", example):
        common_prefix = re.match(r"(.*)[^\n]*\n\1", f"{stems.min()}\n{stems.max()}")
        yield f"{common_prefix[1] if common_prefix else ''}{{label}}{{number}}.*"


def suggest_patterns(ids: pd.Series) -> str:
    """Return path patterns that fit `ids`, each with the classes it yields; "" if none fits."""
    suggestions: dict[tuple[bool, str], str] = {}
    for pattern in [*_generate_directory_patterns(ids), *_generate_file_name_patterns(ids)]:
        with suppress(InputError):
            labels = extract_pattern_fields(ids, pattern)["label"]
            if "/" in pattern or _is_categorical(labels[labels != ""]):
                is_unlikely = _is_majority_match(labels, f"{_PROVENANCE_PATTERN}(/.*)?")
                suggestions.setdefault((is_unlikely, summarise_classes(labels.tolist())), pattern)
    top_keys = sorted(suggestions, key=lambda key: key[0])[:_MAX_SUGGESTIONS]
    return " or ".join(f"'{suggestions[key]}' ({key[1]})" for key in top_keys)
