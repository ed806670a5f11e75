"""What each side can learn of the other's data, measured by attacking throwaway copies."""

from dataclasses import asdict
from pathlib import Path

from flwr_vfl.audit.privacy.cases import Case, job_case, party_case
from flwr_vfl.audit.privacy.charts import budget_chart, picture_grid, preset_chart
from flwr_vfl.audit.privacy.examination import ATTACKS, Examination
from flwr_vfl.audit.privacy.verdicts import best_columns, verdicts
from flwr_vfl.audit.section import Section, picture, render
from flwr_vfl.clients.config import load_party
from flwr_vfl.clients.model import Record, newest_model
from flwr_vfl.clients.settings import PartySettings
from flwr_vfl.data.sources.reading import read_table
from flwr_vfl.devices import DeviceName
from flwr_vfl.errors import InputError
from flwr_vfl.models.task import METRIC_NAMES


def audit_privacy(folder: Path, device: DeviceName) -> Section:
    """Attack the features and the labels of the finished local job in `folder`."""
    return _section(job_case(folder, device), device)


def audit_party(config: Path, device: DeviceName) -> Section:
    """Attack the features of the party that the ``party.toml`` at `config` describes."""
    node = load_party(config)
    model, datasets = newest_model(node.store.folder), node.party.datasets
    names = [Record.load(model)[0].dataset if model else "train", *datasets]
    if (dataset := next((name for name in names if name in datasets), None)) is None:
        raise InputError(f"{config}: 'data' lists no file. Name the party's file.")
    return _alone(node.name, node.party, datasets[dataset], model, device)


def audit_party_store(store: Path, data: Path, device: DeviceName) -> Section:
    """Attack the features in the file `data`, under the settings of the newest model in `store`."""
    if (model := newest_model(store)) is None:
        raise InputError(
            f"{store} holds no finished model. Give a party's store, such as DIR/parties/NAME."
        )
    record, _ = Record.load(model)
    settings = PartySettings.parse(record.settings, str(model))
    return _alone(record.party, settings, data, model, device)


def _alone(
    name: str, settings: PartySettings, data: Path, model: Path | None, device: DeviceName
) -> Section:
    settings = settings.model_copy(update={"device": device})
    return _section(party_case(name, settings, read_table(data, settings), model), device)


def _section(case: Case, device: DeviceName) -> Section:
    examination = Examination(case, device)
    findings = examination.run()
    grids = {
        name: picture(picture_grid({ATTACKS[key].title: leak for key, leak in leaks.items()}))
        for name, leaks in examination.leaks.items()
        if any(leak.pictures is not None for leak in leaks.values())
    }
    charts = {
        key: picture(chart(findings))
        for key, chart in (("presets", preset_chart), ("budgets", budget_chart))
        if findings["metric"] and findings[key]
    }
    html = render(
        "privacy.html",
        **findings,
        attacks={key: asdict(attack) for key, attack in ATTACKS.items()},
        metric_names=METRIC_NAMES,
        grids=grids,
        columns={name: best_columns(party) for name, party in findings["parties"].items()},
        charts=charts,
    )
    return Section("privacy", findings, html, verdicts(findings), shows_private_rows=bool(grids))
