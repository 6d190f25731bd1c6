# Threads, signal handling, fork safety and scratch memory, independent of the search.
# Cimports no other directory.
