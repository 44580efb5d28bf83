// A Clang plugin that scripts/lint loads into clang-tidy.
//
// clang-tidy matches every check against every declaration of a translation unit, and then discards the
// diagnostics that are in system headers. Those headers are most of each unit, so this plugin removes them from
// the traversal, as clangd does. All of the project's sources and headers are still checked.
#include <clang/AST/ASTConsumer.h>
#include <clang/AST/ASTContext.h>
#include <clang/Frontend/FrontendPluginRegistry.h>

namespace {

class ScopeConsumer : public clang::ASTConsumer {
  void HandleTranslationUnit(clang::ASTContext& context) override {
    std::vector<clang::Decl*> scope;
    for (clang::Decl* declaration : context.getTranslationUnitDecl()->decls()) {
      const clang::SourceLocation location = declaration->getLocation();
      if (location.isValid() && !context.getSourceManager().isInSystemHeader(location))
        scope.push_back(declaration);
    }
    context.setTraversalScope(scope);
  }
};

class ScopeAction : public clang::PluginASTAction {
  std::unique_ptr<clang::ASTConsumer> CreateASTConsumer(clang::CompilerInstance&, llvm::StringRef) override {
    return std::make_unique<ScopeConsumer>();
  }
  bool ParseArgs(const clang::CompilerInstance&, const std::vector<std::string>&) override { return true; }
  ActionType getActionType() override { return AddBeforeMainAction; }
};

const clang::FrontendPluginRegistry::Add<ScopeAction> kRegistration("skip-system-headers", "");

}  // namespace
