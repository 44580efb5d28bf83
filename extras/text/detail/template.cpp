// The parser turns tokens straight into closures.
#include "cairn/extras/text/detail/template.h"

#include <map>
#include <nlohmann/json.hpp>

#include "cairn/extras/text/detail/template_tokens.h"
#include "cairn/extras/text/detail/template_values.h"
#include "cairn/extras/text/detail/unicode.h"
#include "cairn/tensor/file.h"

namespace cairn::nn {
namespace {

// Without a limit, nested loops or a value that doubles would give a short template exponential time.
constexpr int64_t kFreeWork = 100'000 * jinja::kStepWork;
constexpr int64_t kWorkPerInput = 100;

}  // namespace

struct Template::State {
  void charge_work(int64_t work) {
    remaining_work -= jinja::kStepWork + work;
    check(remaining_work >= 0, "work limit exceeded: rendering costs more than {} times a copy of the input",
          kWorkPerInput);
  }

  int64_t remaining_work = 0;
  std::map<std::string, jinja::Value> variables;
  std::string output;
};

namespace jinja {
namespace {

using State = Template::State;
using Expression = std::function<Value(State&)>;
using Statement = std::function<void(State&)>;

constexpr int kMaxDepth = 100;

Expression constant(Json value) {
  return [shared = make_value(std::move(value))](State& /*state*/) { return shared; };
}

template <class... Operands>
Expression call(std::string name, std::vector<Expression> list, Operands... operands) {
  (list.push_back(std::move(operands)), ...);
  return [name = std::move(name), list = std::move(list)](State& state) {
    Values values;
    values.reserve(list.size());
    for (const Expression& operand : list) values.push_back(operand(state));
    state.charge_work(estimate_work(name, values));
    return jinja::apply(name, values);
  };
}

class Parser {
 public:
  explicit Parser(std::string_view source) : tokens_(tokenize(source)) {}

  Statement parse() {
    Statement result = block();
    if (next().kind != Token::end) reject();
    return result;
  }

 private:
  const Token& next() const { return tokens_[index_]; }
  bool is_next(std::string_view word) const { return next().kind == Token::word && next().value == word; }
  bool accept(std::string_view word) { return is_next(word) && ++index_; }
  [[noreturn]] void reject() const { fail("its syntax at '{:.100}' is not implemented", next().value); }
  void expect(std::string_view word) {
    if (!accept(word)) reject();
  }
  void close() { expect("end of tag"); }
  void close(std::string_view word) {
    expect(word);
    close();
  }
  std::string name() {
    if (next().kind != Token::word || is_next("end of tag") ||
        !(next().value[0] == '_' || std::isalpha(next().value[0] & 0xFF)))
      reject();
    return tokens_[index_++].value;
  }
  template <class Result>
  Result nested(Result (Parser::*part)()) {
    check(++depth_ <= kMaxDepth, "it is nested more than {} deep", kMaxDepth);
    Result result = (this->*part)();
    --depth_;
    return result;
  }

  /// Statements up to the end, or into a tag that starts no statement, such as "endif".
  Statement block() {
    std::vector<Statement> statements;
    for (;;) {
      if (next().kind == Token::text) {
        statements.push_back(print(constant(tokens_[index_++].value)));
      } else if (accept("{{")) {
        statements.push_back(print(expression()));
        close();
      } else if (accept("{%") && (is_next("if") || is_next("for") || is_next("set") || is_next("generation"))) {
        statements.push_back(nested(&Parser::statement));
      } else {
        return [statements = std::move(statements)](State& state) {
          for (const Statement& run : statements) {
            state.charge_work(0);
            run(state);
          }
        };
      }
    }
  }

  static Statement print(Expression value) {
    return [value = std::move(value)](State& state) {
      const std::string text = to_text(value(state));
      state.charge_work(std::ssize(text));
      state.output += text;
    };
  }

  Statement statement() {
    if (accept("if") || accept("elif")) return condition();
    if (accept("for")) return loop();
    if (accept("set")) {
      const std::string target = name();
      expect("=");
      Expression value = expression();
      close();
      return [target, value = std::move(value)](State& state) { state.variables[target] = value(state); };
    }
    close("generation");  // It only marks the assistant's text, for transformers.
    Statement body = block();
    close("endgeneration");
    return body;
  }

  Statement condition() {
    Expression test = expression();
    close();
    Statement if_true = block(), if_false = [](State& /*state*/) {};
    if (is_next("elif")) {
      if_false = nested(&Parser::statement);
    } else {
      if (is_next("else")) {
        close("else");
        if_false = block();
      }
      close("endif");
    }
    return [test = std::move(test), if_true = std::move(if_true), if_false = std::move(if_false)](
               State& state) { (is_truthy(test(state)) ? if_true : if_false)(state); };
  }

  Statement loop() {
    std::string target = name();
    while (accept(",")) target += fmt::format(", {}", name());
    expect("in");
    Expression items = logic("or");
    close();
    Statement body = block();
    close("endfor");
    return [target, items = std::move(items), body = std::move(body)](State& state) {
      const Value list = items(state);
      check(target.find(',') == std::string::npos && (!list || list->is_array()),
            "'for {:.100}' is implemented only with one name and a list", target);
      const auto outer = state.variables;  // Assignments are local to one iteration.
      const auto size = static_cast<int64_t>(list ? list->size() : 0);
      for (int64_t i = 0; i < size; ++i) {
        state.variables[target] = Value(list, &(*list)[i]);
        Json info = {{"index0", i},          {"index", i + 1},  {"revindex0", size - i - 1},
                     {"revindex", size - i}, {"first", i == 0}, {"last", i + 1 == size},
                     {"length", size}};
        if (i > 0) info["previtem"] = (*list)[i - 1];
        if (i + 1 < size) info["nextitem"] = (*list)[i + 1];
        state.charge_work(estimate_copy_work(info) + kStepWork * std::ssize(outer) / 10);
        state.variables["loop"] = make_value(std::move(info));
        body(state);
        state.variables = outer;
      }
    };
  }

  Expression expression() { return nested(&Parser::choice); }

  Expression choice() {
    Expression if_true = logic("or");
    if (!accept("if")) return if_true;
    Expression test = logic("or");
    Expression if_false = accept("else") ? expression() : nullptr;
    return
        [test = std::move(test), if_true = std::move(if_true), if_false = std::move(if_false)](State& state) {
          return is_truthy(test(state)) ? if_true(state) : if_false ? if_false(state) : nullptr;
        };
  }

  Expression logic(std::string_view word) {
    const bool any = word == "or";
    const auto operand = [&] { return any ? logic("and") : negation(); };
    Expression left = operand();
    while (accept(word)) {
      left = [any, first = std::move(left), second = operand()](State& state) {
        state.charge_work(0);
        const Value value = first(state);
        return is_truthy(value) == any ? value : second(state);
      };
    }
    return left;
  }

  Expression negation() {
    if (accept("not")) return call("not", {}, nested(&Parser::negation));
    Expression left = arithmetic(0);
    const bool negated = accept("not");
    if (negated && !is_next("in")) reject();
    for (const char* symbol : {"==", "!=", "<", "<=", ">", ">=", "in"}) {
      if (!accept(symbol)) continue;
      left = call(symbol, {}, std::move(left), arithmetic(0));
      break;
    }
    return negated ? call("not", {}, std::move(left)) : left;
  }

  Expression arithmetic(size_t level) {
    constexpr std::array<std::string_view, 3> kLevels = {"+-", "~", "%*/"};
    if (level == kLevels.size()) return filtered();
    Expression left = arithmetic(level + 1);
    while (next().kind == Token::word && next().value.find_first_of(kLevels[level]) == 0) {
      const std::string symbol = tokens_[index_++].value;
      left = call(symbol, {}, std::move(left), arithmetic(level + 1));
    }
    return left;
  }

  Expression filtered() {
    Expression value = accept("-") ? call("-", {}, postfix()) : postfix();
    for (;;) {
      if (accept("|")) {
        value = with_arguments(fmt::format("|{}", name()), std::move(value));
      } else if (accept("is")) {
        const bool negated = accept("not");
        value = with_arguments(fmt::format("is {}", name()), std::move(value));
        if (negated) value = call("not", {}, std::move(value));
      } else {
        return value;
      }
    }
  }

  /// Calls `function` on `first`, if not null, and on the argument list. A keyword becomes part of the
  /// name.
  Expression with_arguments(std::string function, Expression first) {
    std::vector<Expression> arguments;
    if (first) arguments.push_back(std::move(first));
    for (const bool open = accept("("); open && !accept(")");) {
      if (next().kind == Token::word && tokens_[index_ + 1].kind == Token::word &&
          tokens_[index_ + 1].value == "=") {
        function += fmt::format(" with {}", name());
        expect("=");
      }
      arguments.push_back(expression());
      if (!is_next(")")) expect(",");
    }
    return call(std::move(function), std::move(arguments));
  }

  Expression postfix() {
    Expression value = primary();
    for (;;) {
      if (accept(".")) {
        const std::string key = name();
        value = is_next("(") ? with_arguments(fmt::format(".{}", key), std::move(value))
                             : call("[]", {}, std::move(value), constant(key));
      } else if (accept("[")) {
        Expression start = is_next(":") ? constant(nullptr) : expression();
        value = accept(":") ? call("[:]", {}, std::move(value), std::move(start),
                                   is_next("]") ? constant(nullptr) : expression())
                            : call("[]", {}, std::move(value), std::move(start));
        expect("]");
      } else {
        return value;
      }
    }
  }

  Expression primary() {
    if (next().kind == Token::string) {
      std::string text;
      while (next().kind == Token::string) text += tokens_[index_++].value;
      return constant(text);
    }
    if (accept("(")) {
      Expression inner = expression();
      expect(")");
      return inner;
    }
    if (accept("[")) {
      std::vector<Expression> items;
      while (!accept("]")) {
        items.push_back(expression());
        if (!is_next("]")) expect(",");
      }
      return call("[,]", std::move(items));
    }
    if (accept("true") || accept("True")) return constant(true);
    if (accept("false") || accept("False")) return constant(false);
    if (accept("none") || accept("None")) return constant(nullptr);
    if (next().value.size() < 10 && next().value.find_first_not_of("0123456789") == std::string::npos) {
      return constant(std::stoi(tokens_[index_++].value));
    }
    const std::string variable = name();
    if (is_next("(")) return with_arguments(variable, nullptr);
    return [variable](State& state) {
      const auto found = state.variables.find(variable);
      return found == state.variables.end() ? nullptr : found->second;
    };
  }

  std::vector<Token> tokens_;
  size_t index_ = 0;
  int depth_ = 0;
};

}  // namespace
}  // namespace jinja

Template::Template(std::string source) {
  check(std::ssize(source) <= kMaxBytes, "it is longer than {} bytes", kMaxBytes);
  check(unicode::find_invalid(source) == std::string::npos, "it is not UTF-8");
  source = clean_text(std::move(source));
  if (source.ends_with('\n')) source.pop_back();
  run_ = jinja::Parser(source).parse();
}

std::string Template::render(Json variables) const {
  State state;
  for (const char* function : {"strftime_now", "raise_exception"})
    state.variables[function] = jinja::make_value(true);
  const jinja::Value root = jinja::make_value(std::move(variables));
  for (auto entry = root->begin(); entry != root->end(); ++entry)
    state.variables[entry.key()] = jinja::Value(root, &*entry);
  state.remaining_work = kFreeWork + kWorkPerInput * jinja::estimate_copy_work(*root);
  run_(state);
  return std::move(state.output);
}

}  // namespace cairn::nn
