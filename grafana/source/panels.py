"""The three kinds of panel that the dashboards are made of."""

from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import NamedTuple

from grafana_foundation_sdk.builders import common, dashboard, prometheus, timeseries
from grafana_foundation_sdk.builders import stat as stats
from grafana_foundation_sdk.builders import table as tables
from grafana_foundation_sdk.models import common as enums
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

Panel = stats.Panel | tables.Panel | timeseries.Panel

DATASOURCE = enums.DataSourceRef(type_val="prometheus", uid="${datasource}")
RATIO = "percentunit"
UNKNOWN = "unknown"
_TITLES = {"instance": "Node", "gpu": "GPU", "pid": "PID", "uuid": "UUID", "gpu_instance": "MIG instance"}


class Column(NamedTuple):
    title: str
    query: str
    unit: str = "none"
    may_be_unknown: bool | None = None  # by default only a ratio may; otherwise an empty cell means none


def link(title: str, uid: str, **variables: str) -> dashboard.DashboardLink:
    """To another dashboard, with the same time range and data source."""
    chosen = "".join(f"&var-{name}={value}" for name, value in variables.items())
    kept = "${__url_time_range}&${datasource:queryparam}"
    return dashboard.DashboardLink(title).url(f"/d/gpumon-{uid}?{kept}{chosen}")


def cell(label: str) -> str:
    """In a table's link, this label's value in the row."""
    return f'${{__data.fields["{_title(label)}"]:percentencode}}'


def stat(title: str, about: str, query: str, unit: str = "none", alarm: str | None = None) -> stats.Panel:
    """`alarm` is its colour when above 0."""
    steps = [models.Threshold(color="text"), *([models.Threshold(value=1, color=alarm)] if alarm else [])]
    return (
        stats.Panel()
        .title(title)
        .description(about)
        .datasource(DATASOURCE)
        .span(4)
        .height(3)
        .unit(unit)
        .no_value(UNKNOWN)
        .graph_mode(enums.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .thresholds(dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps))
        .with_target(_query(0, query).instant())
    )


def graph(
    title: str, about: str, lines: Mapping[str, str], unit: str = "none", width: int = 8, stack: bool = False
) -> timeseries.Panel:
    """`lines` has a query for each legend."""
    legend = common.VizLegendOptions().show_legend(True).display_mode(enums.LegendDisplayMode.LIST)
    tooltip = common.VizTooltipOptions().mode(enums.TooltipDisplayMode.MULTI)
    panel = (
        timeseries.Panel()
        .title(title)
        .description(about)
        .datasource(DATASOURCE)
        .span(width)
        .height(8)
        .unit(unit)
        .max_data_points(300)
        .show_points(enums.VisibilityMode.NEVER)
        .legend(legend.placement(enums.LegendPlacement.BOTTOM))
        .tooltip(tooltip.sort(enums.SortOrder.DESCENDING))
    )
    if unit != "celsius":
        panel.min(0)
    if unit == RATIO:
        panel.axis_soft_max(1)
    if stack:
        panel.stacking(common.StackingConfig().mode(enums.StackingMode.NORMAL)).fill_opacity(40)
    for place, (name, query) in enumerate(lines.items()):
        panel.with_target(_query(place, query).range().legend_format(name))
    return panel


def table(
    title: str,
    about: str,
    labels: Sequence[str],
    columns: Sequence[Column],
    links: Mapping[str, dashboard.DashboardLink] = {},
    sort: str | None = None,
    width: int = 24,
    height: int = 8,
) -> tables.Panel:
    """Rows are joined on the labels that every query has. A column with no title only supplies labels."""
    fields = [f"Value #{letter}" for letter in ascii_uppercase[: len(columns)]] if columns[1:] else ["Value"]
    titles = {label: _title(label) for label in labels}
    titles |= {field: column.title for field, column in zip(fields, columns, strict=True) if column.title}
    steps: dict[str, object] = {
        "merge": {},
        "filterFieldsByName": {"include": {"names": list(titles)}},
        "organize": {"indexByName": {name: at for at, name in enumerate(titles)}, "renameByName": titles},
    }
    panel = (
        tables.Panel()
        .title(title)
        .description(about)
        .datasource(DATASOURCE)
        .span(width)
        .height(height)
        .filterable(True)
        .min_width(70)
        .cell_height(enums.TableCellHeight.SM)
        .transformations([models.DataTransformerConfig(id_val=id, options=it) for id, it in steps.items()])
    )
    if sort:
        panel.sort_by([common.TableSortByFieldState().display_name(sort).desc(True)])
    for place, column in enumerate(columns):
        panel.with_target(_query(place, column.query).instant().format(PromQueryFormat.TABLE))
        if column.title:
            settings = [models.DynamicConfigValue("unit", column.unit)]
            if column.unit == RATIO if column.may_be_unknown is None else column.may_be_unknown:
                settings.append(models.DynamicConfigValue("noValue", UNKNOWN))
            panel.override_by_name(column.title, settings)
    for label, target in links.items():
        panel.override_by_name(_title(label), [models.DynamicConfigValue("links", [target.build()])])
    return panel


def _query(place: int, query: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(DATASOURCE).ref_id(ascii_uppercase[place]).expr(query)


def _title(label: str) -> str:
    return _TITLES.get(label, label.replace("_", " ").capitalize())
