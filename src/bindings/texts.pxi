# Tables of text, stored as UTF-8 `data` and `offsets` into it. Byte order is then the order of the code points.
# Every offset is checked where it is read, so a damaged table gives an error.
cimport numpy as cnp
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport int64_t, uint64_t, uint8_t
from libc.stdlib cimport qsort
from libc.string cimport memcmp, memcpy

from bindings.arrays cimport check_row_index, get_array_data, new_block, new_vector


cdef struct Text:
    const char* data
    Py_ssize_t length


cdef struct TextTable:
    const char* data
    const int64_t* offsets
    Py_ssize_t n_bytes
    Py_ssize_t n_texts


cdef struct SortedText:
    uint64_t prefix  # the first eight bytes of `text`, as a big-endian integer, which decide most comparisons
    Text text
    int64_t index


cdef TextTable as_text_table(data, offsets) except *:
    return TextTable(
        <char*>get_array_data(data, cnp.NPY_UINT8, 1), <int64_t*>get_array_data(offsets, cnp.NPY_INT64, 1), len(data),
        len(offsets) - 1,
    )


cdef inline Text get_text(const TextTable* table, int64_t index) except *:
    check_row_index(index, table.n_texts)
    cdef int64_t start = table.offsets[index]
    cdef int64_t end = table.offsets[index + 1]
    if not 0 <= start <= end <= table.n_bytes:
        raise ValueError(f"text offsets must ascend within [0, {table.n_bytes}], got {start} and {end}")
    return Text(table.data + start, end - start)


cdef inline int compare_texts(Text first, Text second) noexcept nogil:
    cdef int order = memcmp(first.data, second.data, min(first.length, second.length))
    return order if order else <int>(first.length > second.length) - <int>(first.length < second.length)


cdef int compare_sorted_texts(const void* first_entry, const void* second_entry) noexcept nogil:
    cdef const SortedText* first = <SortedText*>first_entry
    cdef const SortedText* second = <SortedText*>second_entry
    if first.prefix != second.prefix:
        return 1 if first.prefix > second.prefix else -1
    return compare_texts(first.text, second.text)


cdef inline bytes encode_text(str text):
    return text.encode("utf-8", "surrogatepass")


def encode_texts(list texts):
    """Return the (data, offsets) of a list of strings."""
    cdef cnp.ndarray offsets = new_vector(len(texts) + 1, cnp.NPY_INT64)
    cdef int64_t* starts = <int64_t*>cnp.PyArray_DATA(offsets)
    cdef bytes joined = encode_text("".join(texts))
    cdef Py_ssize_t index
    cdef str text
    starts[0] = 0
    for index, text in enumerate(texts):
        starts[index + 1] = starts[index] + (len(text) if text.isascii() else len(encode_text(text)))
    cdef cnp.ndarray data = new_vector(len(joined), cnp.NPY_UINT8)
    memcpy(cnp.PyArray_DATA(data), <char*>joined, len(joined))
    return data, offsets


def decode_texts(data, offsets, indices):
    """Return a list of the strings at `indices`, with None for a negative index."""
    cdef TextTable table = as_text_table(data, offsets)
    cdef const int64_t* text_indices = <int64_t*>get_array_data(indices, cnp.NPY_INT64, 1)
    cdef list texts = [None] * len(indices)
    cdef Py_ssize_t position
    cdef Text text
    for position in range(len(texts)):
        if text_indices[position] >= 0:
            text = get_text(&table, text_indices[position])
            texts[position] = PyUnicode_DecodeUTF8(text.data, text.length, "surrogatepass")
    return texts


def gather_texts(data, offsets, indices):
    """Return the (data, offsets) of the texts at `indices`."""
    cdef TextTable table = as_text_table(data, offsets)
    cdef const int64_t* text_indices = <int64_t*>get_array_data(indices, cnp.NPY_INT64, 1)
    cdef Py_ssize_t count = len(indices)
    cdef cnp.ndarray new_offsets = new_vector(count + 1, cnp.NPY_INT64)
    cdef int64_t* starts = <int64_t*>cnp.PyArray_DATA(new_offsets)
    cdef Py_ssize_t position
    cdef Text text
    starts[0] = 0
    for position in range(count):
        starts[position + 1] = starts[position] + get_text(&table, text_indices[position]).length
    cdef cnp.ndarray new_data = new_vector(starts[count], cnp.NPY_UINT8)
    for position in range(count):
        text = get_text(&table, text_indices[position])
        memcpy(<char*>cnp.PyArray_DATA(new_data) + starts[position], text.data, text.length)
    return new_data, new_offsets


cdef Py_ssize_t measure_common_prefix(const TextTable* table) except -1:
    cdef Py_ssize_t length = get_text(table, 0).length if table.n_texts else 0
    cdef Py_ssize_t index, position
    cdef Text text
    for index in range(1, table.n_texts):
        text = get_text(table, index)
        length = min(length, text.length)
        position = 0
        while position < length and text.data[position] == table.data[table.offsets[0] + position]:
            position += 1
        length = position
    return length


def rank_texts(data, offsets):
    """Return each text's rank among the distinct texts."""
    cdef TextTable table = as_text_table(data, offsets)
    cdef list temporaries = []
    cdef SortedText* entries = <SortedText*>new_block(temporaries, table.n_texts * sizeof(SortedText))
    cdef Py_ssize_t skipped = measure_common_prefix(&table)
    cdef Py_ssize_t index, position
    cdef uint64_t prefix
    cdef Text text
    for index in range(table.n_texts):
        text = get_text(&table, index)
        text = Text(text.data + skipped, text.length - skipped)
        prefix = 0
        for position in range(8):
            prefix = prefix << 8 | (<uint8_t>text.data[position] if position < text.length else 0)
        entries[index] = SortedText(prefix, text, index)
    cdef cnp.ndarray result = new_vector(table.n_texts, cnp.NPY_INT64)
    cdef int64_t* ranks = <int64_t*>cnp.PyArray_DATA(result)
    cdef int64_t rank = 0
    with nogil:
        qsort(entries, table.n_texts, sizeof(SortedText), compare_sorted_texts)
        for position in range(table.n_texts):
            if position and compare_sorted_texts(entries + position - 1, entries + position):
                rank += 1
            ranks[entries[position].index] = rank
    return result


def are_texts_ascending(data, offsets):
    cdef TextTable table = as_text_table(data, offsets)
    cdef Text previous, text
    cdef Py_ssize_t index
    for index in range(table.n_texts):
        text = get_text(&table, index)
        if index and compare_texts(previous, text) >= 0:
            return False
        previous = text
    return True


cdef Py_ssize_t count_texts_below(const TextTable* table, str text, uint8_t* is_found) except -1:
    cdef bytes encoded = encode_text(text)
    cdef Py_ssize_t low = 0
    cdef Py_ssize_t high = table.n_texts
    cdef Py_ssize_t middle
    cdef int order
    is_found[0] = False
    while low < high:
        middle = (low + high) >> 1
        order = compare_texts(get_text(table, middle), Text(<char*>encoded, len(encoded)))
        if order == 0:
            is_found[0] = True
            return middle
        if order < 0:
            low = middle + 1
        else:
            high = middle
    return low


def find_text(data, offsets, str text):
    """Return how many texts of a sorted table are less than `text`, and whether the next one equals it."""
    cdef TextTable table = as_text_table(data, offsets)
    cdef uint8_t is_found
    cdef Py_ssize_t rank = count_texts_below(&table, text, &is_found)
    return rank, is_found != 0


def find_texts(data, offsets, list texts):
    """Return the two results of `find_text` as arrays."""
    cdef TextTable table = as_text_table(data, offsets)
    cdef cnp.ndarray ranks = new_vector(len(texts), cnp.NPY_INT64)
    cdef cnp.ndarray are_found = new_vector(len(texts), cnp.NPY_BOOL)
    cdef Py_ssize_t index
    for index in range(len(texts)):
        (<int64_t*>cnp.PyArray_DATA(ranks))[index] = count_texts_below(
            &table, texts[index], <uint8_t*>cnp.PyArray_DATA(are_found) + index
        )
    return ranks, are_found
