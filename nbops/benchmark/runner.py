"""Run a suite's cases in this process."""

import gc

from tqdm import tqdm

from nbops.benchmark.cases import Case, Cases, Settings, describe_failure
from nbops.benchmark.results import Row, Table


def empty_table(name: str, suite: Cases, settings: Settings) -> Table:
    title = (suite.__doc__ or name).partition("\n")[0]
    return Table(name, title, settings.device_name, settings.dtype.name)


def run_case(case: Case, settings: Settings) -> Row:
    """Run a case on its device. One that raises gives a failed row."""
    try:
        with settings.device.activate():
            row = case.run()
    except Exception as error:
        row = Row(failures=[describe_failure("the case", error)])
    row.case = case.name
    _release_memory(settings, row)
    return row


def fill(table: Table, suite: Cases, settings: Settings) -> None:
    """Run a suite's cases with a progress bar, and add each row to the table."""
    cases = list(suite(settings))
    description = f"{table.suite} on {table.device}"
    with tqdm(cases, description, unit="case", leave=False, disable=not cases) as progress:
        for case in progress:
            progress.set_postfix_str(case.name)
            table.rows.append(run_case(case, settings))


def _release_memory(settings: Settings, row: Row) -> None:
    """Each case has sizes of its own, so blocks left in a GPU's pools would only pile up."""
    if not settings.on_gpu or row.failures:  # after a fault, every call to the GPU raises
        return
    gc.collect()
    with settings.device.activate():
        settings.device.xp.get_default_memory_pool().free_all_blocks()
        if torch := settings.torch():
            torch.cuda.empty_cache()
