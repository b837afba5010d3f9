# Writes the files under ROOT into the C source OUTPUT, so that the library carries its kernels.
file(GLOB_RECURSE names RELATIVE "${ROOT}" "${ROOT}/*.h" "${ROOT}/*.cu")
list(SORT names)
set(count 0)
foreach(name IN LISTS names)
  file(READ "${ROOT}/${name}" hex HEX)
  string(APPEND everything "${name}:${hex}\n")
  string(REGEX REPLACE "(..)" "0x\\1," bytes "${hex}")
  string(APPEND arrays "static const unsigned char file_${count}[] = {${bytes}0};\n")
  string(APPEND name_list "\"${name}\", ")
  string(APPEND text_list "(const char *)file_${count}, ")
  math(EXPR count "${count} + 1")
endforeach()
string(SHA256 digest "${everything}")
file(WRITE "${OUTPUT}" "#include \"jit/source.h\"
${arrays}const int wm_kernel_file_count = ${count};
const char *const wm_kernel_file_names[] = {${name_list}};
const char *const wm_kernel_file_texts[] = {${text_list}};
const char wm_kernel_files_digest[] = \"${digest}\";
")
