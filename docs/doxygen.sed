# Doxygen's input filter for the headers. It preserves the line numbers of declarations.

# The comment before `#pragma once` documents the file. The added @file line replaces the pragma's line.
0,/^#pragma once/ s|^//|///|
1 s|^///|/// @file\n///|
1! { /^#pragma once/ d }

# Markdown needs four columns of indentation for a code block; the headers use two.
s|^( *///)   |\1     |

# Doxygen rejects a specialization of fmt::formatter unless the namespace is declared.
$ a namespace fmt {}

# Members from this comment to the end of their class are internal.
s|^  // For dist/\.$| private:|
