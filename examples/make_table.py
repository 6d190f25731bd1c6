"""Prints a small synthetic CSV table for the command line examples: purchases by age and salary."""

import numpy as np

rng = np.random.default_rng(0)
print("customer_id,age,salary,bought")
for row_index in range(400):
    age = rng.integers(18, 61)
    salary = rng.integers(15, 151) * 1000
    purchase_score = max((age - 45) / 3, (salary - 110_000) / 9000) + rng.logistic() / 2
    print(f"{1001 + row_index},{age},{salary},{'yes' if purchase_score > 0 else 'no'}")
