"""Tables of runs that our own formulas made, standing for a site unlike the predicted one."""

import csv


def save(rows, name="runs.csv"):
    with open(name, "w", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        writer.writerows(rows)
    return name
