// The report as one page: inline styles and SVG, and no script. Every name goes through `escape`.
#include <algorithm>
#include <cmath>

#include "cairn/extras/report/detail/formats.h"

namespace cairn::report {
namespace {

using Saving = StepMemory::Saving;

constexpr size_t kBlocksShown = 8, kRowsShown = 200;

/// From the bottom of the chart up: the most constant first.
constexpr std::array kLayers{MemoryCategory::parameters, MemoryCategory::optimizer, MemoryCategory::gradients,
                             MemoryCategory::activations, MemoryCategory::workspace};
constexpr std::array kStages{Stage::forward, Stage::backward, Stage::replay, Stage::update};

constexpr std::string_view kStyle = R"(
:root{--page:#f6f7f9;--card:#fff;--ink:#1b2330;--soft:#5d6879;--line:#e2e6ec;--warn:#92400e;--warn-bg:#fef3c7}
@media(prefers-color-scheme:dark){:root{--page:#11151c;--card:#1a202a;--ink:#e6eaf0;--soft:#98a3b3;
--line:#2c3542;--warn:#fcd34d;--warn-bg:#3d2f0c}}
.parameters{--c:#64748b}.optimizer{--c:#a9b6c8}.gradients{--c:#f0a23b}.activations{--c:#3b82d6}
.workspace{--c:#a26bd6}.forward{--c:#2f9e77}.backward{--c:#475569}.replay{--c:#e5566d}.update{--c:#c3cad5}
*{box-sizing:border-box}
body{margin:0;background:var(--page);color:var(--ink);font:14px/1.45 system-ui,sans-serif}
main{max-width:1120px;margin:auto;padding:24px}
h1{margin:0;font-size:24px;overflow-wrap:anywhere}h2{margin:0;font-size:16px}
p{margin:2px 0 10px;color:var(--soft)}
section,.cards div{background:var(--card);border:1px solid var(--line);border-radius:10px;padding:14px 18px}
section{margin-top:12px;overflow-x:auto}
.cards{display:grid;grid-template-columns:repeat(auto-fit,minmax(210px,1fr));gap:12px;color:var(--soft)}
.cards b{display:block;font-size:24px;color:var(--ink)}.cards div{overflow-wrap:anywhere}
svg{display:block;width:100%;min-width:640px}svg text{fill:var(--soft);font-size:12px}
svg path,svg rect{fill:var(--c)}svg line{stroke:var(--line)}svg circle{fill:var(--ink)}
svg .mark{fill:var(--ink);font-weight:600;stroke:var(--card);stroke-width:4;paint-order:stroke}
svg line.budget{stroke:#dc2626;stroke-width:1.5;stroke-dasharray:6 4}svg text.budget{fill:#dc2626}
.legend{display:flex;flex-wrap:wrap;gap:2px 18px;margin-top:4px;color:var(--soft)}.legend b{color:var(--ink)}
i{display:inline-block;width:10px;height:10px;margin-right:6px;border-radius:3px;background:var(--c)}
table{width:100%;border-collapse:collapse;font-variant-numeric:tabular-nums}
th,td{padding:4px 16px 4px 0;text-align:left;white-space:nowrap}
th{color:var(--soft);font-weight:500}td{border-top:1px solid var(--line)}.n{text-align:right}
td.name{font:13px ui-monospace,monospace;white-space:normal;overflow-wrap:anywhere;min-width:160px}
.bar{display:flex;width:140px;height:8px}.bar span{background:var(--c)}.bar .saved{--c:#b4d2f5}
mark{padding:1px 8px;border-radius:9px;background:var(--warn-bg);color:var(--warn);white-space:nowrap}
table+p,p.note{margin:10px 0 0}summary{padding-top:6px;color:var(--soft);cursor:pointer}
)";

std::string escape(std::string_view text) {
  std::string result;
  for (const char character : text) {
    const bool special =
        character == '&' || character == '<' || character == '>' || character == '"' || character == '\'';
    result += special ? fmt::format("&#{};", static_cast<int>(character)) : std::string(1, character);
  }
  return result;
}

double compute_percentage(double part, double total) { return total > 0 ? 100 * part / total : 0; }
double compute_percentage(int64_t part, int64_t total) {
  return compute_percentage(static_cast<double>(part), static_cast<double>(total));
}

/// 1, 2 or 5 times a power of ten, and at least `min_step`.
double round_step(double min_step) {
  const double power = std::pow(10, std::floor(std::log10(min_step)));
  for (const double factor : {1, 2, 5}) {
    if (factor * power >= min_step) return factor * power;
  }
  return 10 * power;
}

class Chart {
 public:
  explicit Chart(const StepMemory& step)
      : step_(step),
        // A much larger budget would compress the chart.
        shows_budget_(step.budget > 0 && step.budget / 3 <= step.peak.total()),
        max_bytes_(1.1 * static_cast<double>(
                             std::max({step.peak.total(), shows_budget_ ? step.budget : 0, kMinBytes}))),
        seconds_(std::max(step.seconds, 1e-6)) {}

  std::string svg() const {
    return fmt::format("<svg viewBox='0 0 {} {}' role='img' aria-label='Memory over time'>{}{}{}{}</svg>\n",
                       kWidth, kBottom + 42, axes(), areas(), stages(), marks());
  }

 private:
  static constexpr double kWidth = 1036, kLeft = 64, kRight = kWidth - 4, kTop = 8, kBottom = 260;
  static constexpr int64_t kMinBytes = 8;

  double x(double time) const { return kLeft + (kRight - kLeft) * time / seconds_; }
  double y(double bytes) const { return kBottom - (kBottom - kTop) * bytes / max_bytes_; }

  static std::string label(double x, double y, std::string_view anchor, std::string_view text,
                           std::string_view style = {}) {
    return fmt::format("<text x='{:.1f}' y='{:.1f}' text-anchor='{}' class='{}'>{}</text>\n", x, y, anchor,
                       style, text);
  }
  std::string level(double bytes, std::string_view style = {}) const {
    return fmt::format("<line x1='{0}' x2='{1}' y1='{2:.1f}' y2='{2:.1f}' class='{3}'/>", kLeft, kRight,
                       y(bytes), style);
  }

  std::string axes() const {
    constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB"};
    size_t power = 0;
    double unit = 1;
    for (; max_bytes_ >= 4096 * unit && power + 1 < kUnits.size(); ++power) unit *= 1024;
    std::string svg;
    const double y_step = round_step(max_bytes_ / unit / 6);
    for (int i = 0; i * y_step * unit <= max_bytes_; ++i) {
      const double bytes = i * y_step * unit;
      svg += level(bytes) +
             label(kLeft - 8, y(bytes) + 4, "end", fmt::format("{:g} {}", i * y_step, kUnits[power]));
    }
    const double x_step = round_step(seconds_ / 10);
    for (int i = 0; i * x_step <= seconds_ * 0.98; ++i) {
      svg += label(x(i * x_step), kBottom + 36, "middle",
                   x_step >= 1 ? fmt::format("{:g} s", i * x_step) : fmt::format("{:g} ms", i * x_step * 1e3));
    }
    return svg;
  }

  /// Each layer is filled down to the axis, and the lower ones are painted over it.
  std::string areas() const {
    std::string svg;
    for (size_t top = kLayers.size(); top-- > 0;) {
      svg += fmt::format("<path class='{}' d='M{} {}", to_string(kLayers[top]), kLeft, kBottom);
      int64_t last = -1;
      for (const StepMemory::Sample& sample : step_.timeline) {
        int64_t bytes = 0;
        for (size_t i = 0; i <= top; ++i) bytes += sample[kLayers[i]];
        if (bytes != last) svg += fmt::format("H{:.1f}V{:.1f}", last < 0 ? kLeft : x(sample.time), y(bytes));
        last = bytes;
      }
      svg += fmt::format("H{}V{}Z'><title>{}</title></path>\n", kRight, kBottom, to_string(kLayers[top]));
    }
    return svg;
  }
  double y(int64_t bytes) const { return y(static_cast<double>(bytes)); }

  std::string stages() const {
    std::string svg;
    const std::vector<StepMemory::Sample>& samples = step_.timeline;
    for (size_t first = 0, end = 0; first < samples.size(); first = end) {
      while (end < samples.size() && samples[end].stage == samples[first].stage) ++end;
      const double from = first == 0 ? kLeft : x(samples[first].time);
      const double to = end < samples.size() ? x(samples[end].time) : kRight;
      svg += fmt::format(
          "<rect class='{0}' x='{1:.2f}' y='{2}' width='{3:.2f}' height='12'><title>{0}</title></rect>",
          to_string(samples[first].stage), from, kBottom + 6, to - from);
    }
    return svg;
  }

  std::string marks() const {
    std::string svg;
    const double peak_x = x(step_.peak.time), peak_y = y(step_.peak.total());
    const bool on_right = peak_x > kWidth / 2;
    if (shows_budget_) {
      svg += level(static_cast<double>(step_.budget), "budget") +
             label(on_right ? kLeft + 6 : kRight, y(step_.budget) - 6, on_right ? "start" : "end",
                   "budget " + format_bytes(step_.budget), "mark budget");
    }
    return svg + fmt::format("<circle cx='{:.1f}' cy='{:.1f}' r='3.5'/>", peak_x, peak_y) +
           label(peak_x + (on_right ? -8 : 8), peak_y - 6, on_right ? "end" : "start",
                 "peak " + format_bytes(step_.peak.total()), "mark");
  }

  const StepMemory& step_;
  bool shows_budget_;
  double max_bytes_, seconds_;
};

std::string render_card(std::string_view heading, const std::string& figure, const std::string& note) {
  return fmt::format("<div>{}<b>{}</b>{}</div>\n", heading, figure, escape(note));
}

std::string render_cards(const StepMemory& step) {
  const Saving& total = step.total;
  return "<div class='cards'>" +
         render_card("Peak", format_bytes(step.peak.total()), "in " + describe_peak(step)) +
         render_card(
             "Reserved at most", format_bytes(step.peak_reserved),
             step.budget > 0 ? "of a budget of " + format_bytes(step.budget) : "with the allocator's cache") +
         render_card("Kept for backward", format_bytes(total.retained_bytes),
                     "a plain run keeps " + format_bytes(total.baseline_bytes)) +
         render_card("Time paid", format_seconds(total.seconds),
                     fmt::format("{:.0f}% of the step, on replay and waiting for offload",
                                 compute_percentage(total.seconds, step.seconds))) +
         "</div>\n";
}

std::string render_timeline(const StepMemory& step) {
  std::string html = "<section><h2>Timeline</h2>" + Chart(step).svg() + "<div class='legend'>At the peak:";
  for (const MemoryCategory category : kLayers) {
    html += fmt::format("<span><i class='{0}'></i>{0} <b>{1}</b></span>", to_string(category),
                        format_bytes(step.peak[category]));
  }
  html += "</div><div class='legend'>Below the axis:";
  for (const Stage stage : kStages)
    html += fmt::format("<span><i class='{0}'></i>{0}</span>", to_string(stage));
  return html + "</div></section>\n";
}

std::string render_residency(const StepMemory& step) {
  std::string html;
  for (const auto& row : tabulate_residency(step)) {
    html +=
        fmt::format("<tr><{0}>{1}<{0} class='n'>{2}<{0} class='n'>{3}<{0} class='n'>{4}<{0} class='n'>{5}\n",
                    html.empty() ? "th" : "td", row[0], row[1], row[2], row[3], row[4]);
  }
  return html.empty() ? html : "<section><h2>Residency</h2><table>" + html + "</table></section>\n";
}

std::string render_block_table(std::span<const StepMemory::Block> blocks, int64_t peak) {
  std::string html =
      "<table><tr><th>Name or module<th>Op<th>Type<th>Category<th class='n'>Size<th class='n'>Of the peak\n";
  for (const StepMemory::Block& block : blocks) {
    html += fmt::format(
        "<tr><td class='name'>{0}<td>{1}<td>{2}<td><i class='{3}'></i>{3}<td class='n'>{4}<td "
        "class='n'>{5:.1f}%\n",
        escape(describe_owner(block)), escape(describe_op(block)), escape(block.type),
        to_string(block.category), format_bytes(block.bytes), compute_percentage(block.bytes, peak));
  }
  return html + "</table>";
}

std::string render_largest_blocks(const StepMemory& step) {
  const std::span<const StepMemory::Block> blocks = step.largest;
  const size_t shown = std::min(blocks.size(), kBlocksShown);
  std::string html = "<section><h2>Largest tensors at the peak</h2>" +
                     render_block_table(blocks.first(shown), step.peak.total());
  if (shown < blocks.size()) {
    html += fmt::format("<details><summary>The next {}</summary>{}</details>", blocks.size() - shown,
                        render_block_table(blocks.subspan(shown), step.peak.total()));
  }
  return html + "</section>\n";
}

std::string render_savings(std::string_view heading, std::string_view column, const std::vector<Saving>& all) {
  if (all.empty()) return {};
  const std::vector<Saving> rows = select_rows(all, kRowsShown);
  int64_t max_bytes = 0;
  for (const Saving& row : rows) max_bytes = std::max({max_bytes, row.baseline_bytes, row.retained_bytes});
  std::string html = fmt::format(
      "<section><h2>{}</h2><table><tr><th>{}<th class='n'>Plain<th class='n'>Kept<th class='n'>Saved<th>"
      "<th class='n'>Offloaded<th class='n'>Ops replayed<th class='n'>Time paid<th>\n",
      heading, column);
  std::map<std::string_view, std::string_view> advice;
  for (const Saving& row : rows) {
    const auto [warning, remedy] = describe(row.verdict);
    if (!warning.empty()) advice.emplace(warning, remedy);
    html += fmt::format(
        "<tr><td class='name'>{}<td class='n'>{}<td class='n'>{}<td class='n'><b>{}</b><td><div class='bar'>"
        "<span class='activations' style='width:{:.1f}%'></span><span class='saved' "
        "style='width:{:.1f}%'></span>"
        "</div><td class='n'>{}<td class='n'>{}<td class='n'>{}<td>{}\n",
        escape(row.name), format_bytes(row.baseline_bytes), format_bytes(row.retained_bytes),
        format_difference(row.saved_bytes()), compute_percentage(row.retained_bytes, max_bytes),
        compute_percentage(std::max<int64_t>(row.saved_bytes(), 0), max_bytes),
        format_bytes(row.offloaded_bytes), row.replayed_ops, format_seconds(row.seconds),
        warning.empty() ? "" : fmt::format("<mark>{}</mark>", warning));
  }
  html += "</table>";
  if (rows.size() < all.size())
    html += fmt::format("<p class='note'>{} of {} rows are shown.</p>", rows.size(), all.size());
  for (const auto& [warning, remedy] : advice)
    html += fmt::format("<p class='note'><mark>{}</mark> {}</p>", warning, remedy);
  return html + "</section>\n";
}

}  // namespace

std::string to_html(const StepMemory& step) {
  return fmt::format(
      "<!doctype html>\n<html lang='en'><meta charset='utf-8'>\n"
      "<meta name='viewport' content='width=device-width,initial-scale=1'>\n<title>{0}</title>\n"
      "<style>{1}</style>\n<main><h1>{0}</h1><p>{2} ops in {3} on {4}</p>\n{5}{6}{7}{8}{9}</main></html>\n",
      escape(step.title), kStyle, step.ops, format_seconds(step.seconds), step.device, render_cards(step),
      render_timeline(step) + render_residency(step),
      render_savings("Checkpoint regions", "Region", step.regions), render_largest_blocks(step),
      render_savings(step.budget > 0 ? "Evictions by the budget" : "Savings outside regions", "Module",
                     step.modules));
}

}  // namespace cairn::report
