"""python -m benchmarks.speed [PART ...]

The parts are logistic, wide, coins, deciding, loading, rare, nuts, rows, bulk, arms, removed,
churn, simulated, features, cold and waits.
"""

from benchmarks.report import run_parts

if __name__ == "__main__":
    # Here, so that the peers' processes import none of it.
    from benchmarks.speed import bulk, churn, growth, live, service, simulated, waits

    run_parts(
        *(live.logistic, live.wide, live.coins, service.deciding, service.loading),
        *(service.rare, growth.nuts, growth.rows, bulk.bulk, growth.arms, growth.removed),
        *(churn.churn, simulated.simulated, simulated.features, waits.cold, waits.waits),
    )
