"""python -m benchmarks.speed [logistic] [coins] [nuts] [rows] [arms] [simulated] [waits]"""

from benchmarks.report import run_parts
from benchmarks.speed import growth, live, simulated, waits

if __name__ == "__main__":
    parts = live.logistic, live.coins, growth.nuts, growth.rows, growth.arms
    run_parts(*parts, simulated.simulated, waits.waits)
